"""What a step sees while it is traced: tensors and symbolic Python scalars."""
