"""Speed and memory beside the peers. Run with `make bench`, or `make bench ONLY=tall` for one suite."""
