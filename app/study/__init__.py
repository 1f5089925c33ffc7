"""Records and analyses studies that consist of webcam videos and screen logs."""
