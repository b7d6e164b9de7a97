"""Batches and unary calls as they travel: encoding, decoding and validation."""
