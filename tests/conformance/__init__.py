"""Ordinary scripts in a swarm get what one machine gets, or are refused by name before any weight is wrong.

| file | job |
|---|---|
| `models.py`, `optimizers.py`, `schedulers.py`, `third_party.py` | what a script is made of |
| `cases.py` | which combinations are tried, and which are refused |
| `script.py` | one machine's model, optimizers and schedulers |
| `references.py` | what the trainers should hold, worked out with plain torch |
| `story.py` | takes a swarm through the four situations, and compares after every batch |
"""
