"""Builds the report: one self-contained HTML page about one run or several.

`oarlock report` and `oarlock.plot_runs` make it from run folders alone, without importing PyTorch.
The runs may still be training. `oarlock.plot_schedule` uses the same page to draw learning rates.

    plots.py        `plot_runs` and `plot_schedule`, which call the modules below.
    runs.py         Finds run folders, and reads their settings, metrics and events.
    charts.py       Turns metrics into charts, and downsamples long curves.
    events.py       Turns events into markers on the charts, and into a table.
    summary.py      A run's state, its headline figures, and where its time went.
    outputs.py      The text and images that runs logged.
    provenance.py   Compares settings, and shows the code and the command of each (re)start.
    formatting.py   Formats numbers and times, and hides secrets.
    page.py         Renders the templates in `assets/`, and saves the page.

Most modules return `TypedDict`s, whose keys the templates and `assets/page.js` read by name.
"""
