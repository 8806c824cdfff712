"""What all ops share: back-end dispatch, argument checks, layouts and saved tensors."""
