"""`python -m gazecaps.export.tracker` regenerates the tracker networks and mean face."""

from gazecaps.export.assets.tracker_networks import main

if __name__ == "__main__":
    main()
