"""An objective as a user would write it, with the public API alone."""

import optax

import attnseg


def make_penalized_objective(model, loss_options, penalty_weight=0.01):
    def compute_loss(params, batch_stats, batch, key):
        variables = {"params": params, "batch_stats": batch_stats}
        logits, batch_stats = attnseg.apply_training(model, variables, batch["image"], key)
        data_loss = attnseg.cross_entropy(logits["out"], batch["label"], loss_options.class_weights)
        penalty = optax.tree.norm(params, squared=True)
        metrics = {"data": data_loss, "penalty": penalty}
        return data_loss + penalty_weight * penalty, metrics, batch_stats

    return compute_loss
