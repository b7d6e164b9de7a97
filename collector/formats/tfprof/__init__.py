"""TensorFlow's profiler: graphs, `RunMetadata`, `ProfileProto` snapshots, and the output of its views."""
