"""Intel's package name, in the Gaudi mode of hpex_hidet."""
