"""The handlers of a training, on a trainer of one weight."""

import logging

import numpy as np
import pytest
import torch
from helpers import refusal
from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer

import monai_uq


def trainer_with(*handlers, epochs=4, steps=25, label=1.0):
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    batches = [{"image": torch.ones(1, 1), "label": torch.full((1, 1), label)}] * steps
    optimizer = torch.optim.SGD(network.parameters(), lr=0)
    return SupervisedTrainer(
        "cpu", epochs, batches, network, optimizer, torch.nn.MSELoss(), epoch_length=steps, train_handlers=handlers
    )


def rates_of(schedule):
    trainer, rates = trainer_with(schedule), []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: rates.append(trainer.optimizer.param_groups[0]["lr"]))
    trainer.run()
    return np.array(rates)


def test_the_rate_warms_up_and_then_follows_a_cosine():
    rates = rates_of(monai_uq.LearningRateSchedule(0.3))
    assert rates[[0, 2, 50, 99]] == pytest.approx([0.1, 0.3, 0.15, 0], abs=1e-3)
    assert (np.diff(rates[2:]) < 0).all()


def test_the_rate_decays_by_epoch():
    assert rates_of(monai_uq.LearningRateSchedule(0.4, decay=0.5)) == pytest.approx(
        np.repeat([0.4, 0.2, 0.1, 0.05], 25)
    )


def test_progress_logs_the_mean_loss_and_stops_at_an_infinite_one(tmp_path, caplog):
    progress = monai_uq.TrainingProgress(Engine(lambda engine, batch: None), tmp_path)
    with caplog.at_level(logging.INFO, "monai_uq"):
        trainer_with(progress, epochs=1, steps=2, label=3.0).run()
    assert "Epoch 1/1  train_loss 9.0000" in caplog.text
    assert "The loss became inf in epoch 1" in refusal(trainer_with(progress, label=np.inf).run)
