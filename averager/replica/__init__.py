"""What is equal on a run's trainers, and what a step does to it. No network and no `nn.Module`."""
