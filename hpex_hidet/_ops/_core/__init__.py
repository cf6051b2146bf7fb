"""What all ops share. Nothing here names one."""
