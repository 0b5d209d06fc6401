"""Which of the changed code ran: the side build that counts lines, and the kernel tracer."""
