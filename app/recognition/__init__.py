"""Face recognition, among the people who are enrolled on this computer."""
