"""CPUs and GPUs: choosing one, its threads and memory, and what differs between them."""
