"""The report as data. ``report.json`` is a `report.Report`, and every page is drawn from one."""
