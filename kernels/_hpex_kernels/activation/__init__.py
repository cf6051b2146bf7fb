"""An activation of each element, alone or as the gate of a second tensor, and its gradients."""
