"""python -m grafana.generator [DIRECTORY]"""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from . import cluster, compare, gpus, overview, run

directory = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "dashboards"
for module in (overview, run, compare, gpus, cluster):
    board = module.build()
    text = json.dumps(board, cls=JSONEncoder, indent=2, ensure_ascii=False, sort_keys=True)
    (directory / f"{board.title.lower()}.json").write_text(text + "\n", "utf-8")
