"""Speed measurements. `make bench` runs them; docs/performance.md gives the method."""
