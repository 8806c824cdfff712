"""What `accelerate` does to each of upstream's modules. Every swap has an `install(module)`."""
