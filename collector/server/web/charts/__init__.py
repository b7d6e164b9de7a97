"""The data of the charts, thinned to what a screen can show. static/charts/ draws them. Unknown values are None."""
