"""Attention over a packed batch, in which each key is seen by one interval of queries.

s   = scale · q · kᵀ, or cap · tanh(that / cap), and −inf where a key is not seen
p   = exp(s − lse),  where lse = log(exp(sink) + sum(exp(s)))
out = dropout(p) · v
ds  = p · (dropout(dout · vᵀ) − δ) · the cap's slope,  where δ = sum(dout · out)
dq  = scale · ds · k,  dk = scale · dsᵀ · q,  dv = dropout(p)ᵀ · dout,  dsink = −sum(exp(sink − lse) · δ)

The softmax is online, as in FlashAttention. One kernel walks the keys for a tile of queries, and makes `out`
or dq. Another walks the queries for a tile of keys, and makes dk and dv. So nothing is atomic.
"""
