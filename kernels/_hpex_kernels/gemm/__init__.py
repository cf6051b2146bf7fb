"""Products of 8-bit float matrices: A B * scale * a_scale * b_scale + bias + addend, summed in float32."""
