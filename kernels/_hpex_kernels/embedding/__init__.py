"""Pooled lookups in many embedding tables at once.

One kernel sums the rows that each segment of a list names. Forward, a segment is a bag and names rows of its table.
Backward, the indices become entries that are sorted by row. Then a segment is a row of a table, and names the pieces
of the output's gradient that flow to it. So no pass needs atomic sums, and each repeats bit for bit.
"""
