"""The shipped weight files. MODEL_CARD.md describes them."""

from pathlib import Path

WEIGHTS_DIRECTORY = Path(__file__).parent
