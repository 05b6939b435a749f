import re
from deltawave.kernels.prefill.spec import ChunkTile
def format_tile(t): return "np{}_rt{}_bpv{}".format(*t)
def is_chunked_id(s): return s.startswith("np")
def parse_tile(s): return ChunkTile(*map(int,re.findall(r"\d+",s)),"wgmma" in s)
