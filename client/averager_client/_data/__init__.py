"""Drawing a dataset's samples, each by one trainer of the run."""
