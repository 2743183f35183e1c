"""One project's shell step, while another project sends a hostile load."""
