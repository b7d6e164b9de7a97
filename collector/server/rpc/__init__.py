"""The gRPC services for questions and administration, and what every call passes through."""
