"""Today's code against each earlier release, through nothing but what is public."""
