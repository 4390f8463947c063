"""What happens to rows between a source and a summary: long logs, choosing rows, and lags."""
