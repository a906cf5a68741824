"""The cuda plugin's head products in plain torch, as `head.rows.Products` describes them, for machines without Hopper.

Each reads and writes the same parts of its tensors as the kernel does.
"""

import math

import torch
import torch.nn.functional as F

from opdock_cuda.head import rows, schedule


def entry(step, *columns):
    return [int(step[getattr(schedule, column).value]) for column in columns]


def up_to(count, unit):
    return -(-count // unit) * unit


def boxes(buffer):
    """A view as [rows / 64, 64, classes / 64, 64]."""
    return buffer.view(buffer.shape[0] // 64, -1, 64, 64).transpose(1, 2)


def unboxed(buffer):
    return boxes(buffer).reshape(buffer.shape).float()


class PlainProducts:
    multiplied = 0  # rows times classes

    def logits(self, chunks, finish, transform, counted=schedule.ROWS.value):
        def level_of(z):
            return transform.softcap * (z * transform.scale / transform.softcap).tanh() if transform.is_capped else z

        def run(x, weight, buffer, step, targets, given, parts, own):
            (first, classes), count = entry(step, "FIRST_CLASS", "CLASSES"), up_to(int(step[counted]), 128)
            PlainProducts.multiplied += count * classes
            z = (x[:count].float() @ weight[first : first + classes].float().T).to(x.dtype).float()
            level, target = level_of(z), targets[:count, None].long()
            slope = 1 - (level / transform.softcap).square() if transform.is_capped else 1
            is_own, found = torch.arange(first, first + classes) == target, None
            if own is not None:
                own.view(-1)[:count] = torch.where(is_own, z, 0).sum(1).where(is_own.any(1), math.nan) if count else 0
            if finish == "powers":
                powers = ((level - given[:count, None]) * transform.rate).exp()
                for tile, (levels, some) in enumerate(zip(level.split(256, 1), powers.split(256, 1), strict=True)):
                    parts[0, tile, :count], parts[1, tile, :count] = levels.amax(1), some.sum(1)
                found = powers * rows.POWER_SCALE.value
            elif finish == "summary":
                for tile, logits in enumerate(z.split(256, 1)):
                    top, best = logits.max(1, keepdim=True)
                    bits = ((level_of(logits) - level_of(top)) * transform.rate / math.log(2)).where(logits != top, 0)
                    powers = bits.exp2().scatter(1, best, 0)
                    parts[:, tile, :count] = torch.stack(
                        [top[:, 0], powers.sum(1), -(powers * bits.clamp(-256)).sum(1)]
                    )
                    own[1, :count] = best[:, 0].float().where(target[:, 0] // 256 == tile, own[1, :count])
            else:
                top, log_total, t, u, v, w = given[:, :count, None]
                below = (level - level_of(top)) * transform.rate
                p, below = (below - log_total).exp(), below.clamp(-256)
                found = torch.where(is_own, t + p * (v + w * below), p * (u + w * below))
            if buffer is not None and count:
                found = F.pad((found * slope).where(target != schedule.IGNORED.value, 0), (0, -classes % 256))
                boxes(buffer)[: count // 64, :, : found.shape[1] // 64] = found.view(count // 64, 64, -1, 64)

        return run

    def of_x(self, chunks):
        def run(buffer, weight, slots, step):
            count, first, classes, whole, splits = entry(step, "ROWS", "FIRST_CLASS", "CLASSES", "WHOLE", "SPLITS")
            across, stages, left = rows.tiles_across(chunks.hidden), up_to(classes, 64) // 64, unboxed(buffer)
            right = F.pad(weight[first : first + classes].float(), (0, -chunks.hidden % 256, 0, -classes % 64))
            tiles = up_to(count, 128) // 128 * across
            work = [(tile, 0, stages) for tile in range(whole if count else 0)]
            work += [
                (tile, stages * part // splits, stages * (part + 1) // splits)
                for part in range(splits)
                for tile in range(whole, tiles)
            ]
            for slot, (tile, start, stop) in enumerate(work):
                down, column, along = tile // across * 128, tile % across * 256, slice(64 * start, 64 * stop)
                product = left[down : down + 128, along] @ right[along, column : column + 256]
                slots[slot] = slots[slot] + product if first else product

        return run

    def of_weight(self, chunks):
        def run(buffer, x, gradient, step):
            first_row, count, first, classes = entry(step, "FIRST_ROW", "ROWS", "FIRST_CLASS", "CLASSES")
            if count := up_to(count, 64):
                product, out = (
                    unboxed(buffer)[:count, :classes].T @ x[:count].float(),
                    gradient[first : first + classes],
                )
                out.copy_(out + product if first_row else product)

        return run
