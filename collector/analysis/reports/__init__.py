"""The cycle report and the roofline."""
