"""`python -m gazecaps.export.demo_clip` regenerates the demo clip."""

from gazecaps.export.assets.demo_clip import main

if __name__ == "__main__":
    main()
