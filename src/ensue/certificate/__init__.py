"""A flat list of all that the answer to one call rested on. While none of it changes, that call has nothing to do."""
