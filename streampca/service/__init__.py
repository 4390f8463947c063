"""The service: an inbox in front of the ordinary job."""
