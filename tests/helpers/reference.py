"""What jembed should compute, stated without it: in float64 NumPy, and in dense JAX."""

import itertools

import jax.numpy as jnp
import numpy as np


def members(bags, num_rows, padding_id=None):
    """For each bag, the positions of the ids that take part."""
    ids = np.asarray(bags.ids)
    return [
        [p for p in range(start, end) if 0 <= ids[p] < num_rows and ids[p] != padding_id]
        for start, end in itertools.pairwise(np.asarray(bags.offsets))
    ]


def embedding_bag(table, bags, mode="sum", padding_id=None, weights=None, xp=np):
    """With xp=jnp it can be differentiated by the table and by `weights`."""
    wide = np.float64 if xp is np else np.float32
    table = xp.asarray(table).astype(wide)
    weights = bags.weights if weights is None else weights
    results = []
    for positions in map(np.array, members(bags, len(table), padding_id)):
        if positions.size == 0:
            results.append(xp.zeros(table.shape[1], wide))
            continue
        w = xp.ones(positions.size, wide) if weights is None else weights[positions].astype(wide)
        rows = table[np.asarray(bags.ids)[positions]] * w[:, None]
        if mode == "max":
            results.append(rows[rows.argmax(axis=0), np.arange(rows.shape[1])])
        else:
            divisor = {"sum": 1, "mean": w.sum(), "sqrtn": xp.sqrt((w * w).sum())}[mode]
            results.append(rows.sum(axis=0) / divisor)
    return xp.stack(results)


def dense_embedding_bag(table, bags, mode="sum", padding_id=None, weights=None):
    return embedding_bag(table, bags, mode, padding_id, weights, xp=jnp)


def table_gradient(num_rows, bags, cotangent):
    """Of a sum lookup."""
    gradient = np.zeros((num_rows, cotangent.shape[1]))
    for bag, positions in enumerate(members(bags, num_rows)):
        for p in positions:
            weight = 1.0 if bags.weights is None else float(bags.weights[p])
            gradient[bags.ids[p]] += weight * np.asarray(cotangent[bag]).astype(np.float64)
    return gradient


# Each rule changes one row `w` and its dict of state `s`, at step t = 1, 2, ...


def _decayed(w, change, lr, weight_decay):
    return (1 - lr * weight_decay) * w - lr * change


def sgd(w, g, s, t, lr, l2=0, weight_decay=0):
    return _decayed(w, g + l2 * w, lr, weight_decay)


def momentum(w, g, s, t, lr, momentum=0.9, nesterov=False, l2=0, weight_decay=0):
    g = g + l2 * w
    s["m"] = momentum * s.get("m", 0) + g
    return _decayed(w, g + momentum * s["m"] if nesterov else s["m"], lr, weight_decay)


def adagrad(
    w, g, s, t, lr, eps=1e-8, initial_accumulator_value=0, l2=0, weight_decay=0, pool=lambda x: x
):
    g = g + l2 * w
    s["s"] = s.get("s", initial_accumulator_value) + pool(g**2)
    return _decayed(w, g / (np.sqrt(s["s"]) + eps), lr, weight_decay)


def rowwise_adagrad(*args, **settings):
    return adagrad(*args, **settings, pool=np.mean)


def _adam_direction(g, s, t, b1=0.9, b2=0.999, eps=1e-8, pool=lambda x: x):
    s["m"] = b1 * s.get("m", 0) + (1 - b1) * g
    s["v"] = b2 * s.get("v", 0) + (1 - b2) * pool(g**2)
    return s["m"] / (1 - b1**t) / (np.sqrt(s["v"] / (1 - b2**t)) + eps)


def adam(w, g, s, t, lr, l2=0, weight_decay=0, **settings):
    return w - lr * (_adam_direction(g + l2 * w, s, t, **settings) + weight_decay * w)


def partial_rowwise_adam(*args, **settings):
    return adam(*args, **settings, pool=np.mean)


def lamb(w, g, s, t, lr, weight_decay=0, **settings):
    u = _adam_direction(g, s, t, **settings) + weight_decay * w
    size, change = np.linalg.norm(w), np.linalg.norm(u)
    return w - lr * (size / change if size and change else 1) * u


def lars(w, g, s, t, lr, momentum=0.9, trust_coefficient=0.001, weight_decay=0):
    size = np.linalg.norm(w)
    below = np.linalg.norm(g) + weight_decay * size
    a = lr * (trust_coefficient * size / below if size and below else 1)
    s["m"] = momentum * s.get("m", 0) + a * (g + weight_decay * w)
    return w - s["m"]


def ftrl(w, g, s, t, lr, l1=0, l2=0, beta=0, initial_accumulator_value=0.1):
    before = s.get("n", initial_accumulator_value)
    s["n"] = before + g**2
    first_z = -w * (beta + np.sqrt(before)) / lr
    s["z"] = z = s.get("z", first_z) + g - (np.sqrt(s["n"]) - np.sqrt(before)) / lr * w
    return np.where(
        np.abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + np.sqrt(s["n"])) / lr + l2)
    )


def train(rule, table, batches, learning_rate, **settings):
    """Steps on the touched rows, for (bags, cotangent) pairs."""
    table = np.asarray(table).astype(np.float64)
    states = [{} for _ in table]
    for step, (bags, cotangent) in enumerate(batches):
        gradient = table_gradient(len(table), bags, cotangent)
        lr = float(learning_rate(step)) if callable(learning_rate) else learning_rate
        for row in {bags.ids[p] for positions in members(bags, len(table)) for p in positions}:
            table[row] = rule(table[row], gradient[row], states[row], step + 1, lr, **settings)
    return table


def limited(rows, max_norm):
    """The rows as `max_norm` scales them, and what turns their gradient into that of `rows`."""
    rows = np.asarray(rows).astype(np.float64)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    is_long = norms > (max_norm or np.inf)
    factors = np.divide(max_norm or 1, norms, out=np.ones_like(norms), where=is_long)
    units = np.divide(rows, norms, out=np.zeros_like(rows), where=is_long)
    return rows * factors, lambda g: factors * (g - units * (g * units).sum(axis=1, keepdims=True))


def top_k(queries, rows, k, exclude=None, ids=None):
    """Scores and ids, by sorting. Row i has `ids[i]`, and `exclude` has a list for each query."""
    ids = np.arange(len(rows)) if ids is None else np.asarray(ids)
    scores, found = np.full((len(queries), k), -np.inf), np.full((len(queries), k), -1)
    for number, query in enumerate(np.asarray(queries).astype(np.float64)):
        with np.errstate(invalid="ignore"):
            own = np.asarray(rows).astype(np.float64) @ query
        counts = (own > -np.inf) & ~np.isin(ids, [] if exclude is None else exclude[number])
        best = np.flatnonzero(counts)[np.lexsort((ids[counts], -own[counts]))][:k]
        scores[number, : len(best)], found[number, : len(best)] = own[best], ids[best]
    return scores, found


def softmax(queries, rows, labels, cotangents, negatives=None, log_q=None, padding_id=None):
    """The losses, and the gradients of the queries and of the rows.

    `negatives` has a row for each query, and defaults to all the ids. `log_q` is by id.
    """
    queries, rows = (np.asarray(array).astype(np.float64) for array in (queries, rows))
    losses, of_queries, of_rows = np.zeros(len(labels)), np.zeros_like(queries), np.zeros_like(rows)
    for number, (query, label) in enumerate(zip(queries, labels, strict=True)):
        if label == padding_id:
            continue
        others = range(len(rows)) if negatives is None else negatives[number]
        ids = np.array([label, *(other for other in others if other not in (label, padding_id))])
        logits = rows[ids] @ query - (0 if log_q is None else log_q[ids])
        total = np.logaddexp.reduce(logits)
        losses[number] = total - logits[0]
        slopes = cotangents[number] * (np.exp(logits - total) - (np.arange(len(ids)) == 0))
        of_queries[number] = slopes @ rows[ids]
        np.add.at(of_rows, ids, slopes[:, None] * query)
    return losses, of_queries, of_rows
