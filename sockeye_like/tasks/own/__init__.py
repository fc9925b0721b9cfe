"""A user's own model and data as a job."""
