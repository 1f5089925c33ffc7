"""`python -m gazecaps.export.subject` regenerates the example study's video."""

from gazecaps.export.assets.rendered_subject import main

if __name__ == "__main__":
    main()
