"""Matrix products in FP8 or a wider dtype: A B * scale * a_scale * b_scale + bias + addend, summed in float32."""
