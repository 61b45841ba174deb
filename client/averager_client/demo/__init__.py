"""A few processes train one small language model together: `python -m averager_client.demo`.

The loop in `_trainer.py` is the part to read, and `_story.py` says what happens to it. Nothing here is public API.
"""
