"""Times our ops beside their peers. `suites` is the way in, and `report` prints what it finds."""
