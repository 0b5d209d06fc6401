"""What is sent to a server: the basic requests and the scenarios, and how they are recorded and replayed."""
