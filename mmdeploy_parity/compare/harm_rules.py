"""The verdict on a detector at reduced precision."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.compare.estimates import binomial_interval
from mmdeploy_parity.compare.measures.base import mean_score_limit
from mmdeploy_parity.compare.weighing import TENTH, Weighing
from mmdeploy_parity.default_limits import TASK_LIMITS
from mmdeploy_parity.results.detections import Harm, LostGroup, PointHarm
from mmdeploy_parity.results.estimate import Estimate
from mmdeploy_parity.settings import Tolerance

# So many boxes at a cut are no work of rounding.
_TOO_MANY_AT_A_CUT = 1 / 3
# A group fails if this share of it is lost, at 95% confidence.
_GROUP_LOSS = 0.5
_CLOSE_SHARE = 0.9
_CLOSE_IMAGES = 3


def weigh_harm(harm: Harm, detections: int, tolerance: Tolerance, weighing: Weighing) -> str:
    """Put all that speaks against a model on the scales, and return what to say if nothing does."""
    limit = tolerance.max_loss or 0.0
    _weigh_emptied_images(harm, limit, weighing)
    # A group that holds most of the loss is the better reason.
    leading = [group for group in harm.groups if 2 * group.lost >= harm.lost + harm.relabelled]
    _weigh_groups(leading, limit, weighing)
    is_close = _is_close(harm, limit)
    if harm.loss:
        fate = 'lost or relabelled' if harm.relabelled else 'lost'
        gone = f'{_counted(harm.loss, harm.objects)} objects are {fate}'
        weighing.loss(harm.loss, limit, gone, is_vouched_for=is_close)
    if harm.invention:
        new = f'{_counted(harm.invention, detections)} detections are invented'
        weighing.loss(harm.invention, limit, new, is_vouched_for=is_close)
    _weigh_groups(harm.groups, limit, weighing)
    _weigh_cuts(harm, detections, tolerance, weighing)
    _weigh_boxes(harm, tolerance, weighing)
    _weigh_scores(harm, tolerance, weighing)
    if harm.keypoints is None:
        return _agreement(harm)
    _weigh_points(harm.keypoints, tolerance, weighing, are_boxes_close=is_close)
    in_place = harm.keypoints.points - harm.keypoints.moved - harm.keypoints.rescored
    return f'{_agreement(harm)} {in_place} of their {harm.keypoints.points} keypoints keep their place and score.'


def _agreement(harm: Harm) -> str:
    """Say what became of every object, in counts that add up."""
    mean_iou = f', at a mean IoU of {1 - harm.overlap_error.value:.2f}' if harm.overlap_error else ''
    kept = f'{harm.kept} of {harm.objects} objects are kept{mean_iou}'
    invented = f'{_are(harm.invented) if harm.invented else "none is"} invented'
    at_a_cut = harm.objects - harm.kept - harm.lost - harm.relabelled
    counts = {'lost': harm.lost, 'relabelled': harm.relabelled, 'tipped over a cut by rounding': at_a_cut}
    fates = [f'{_are(count)} {fate}' for fate, count in counts.items() if count]
    return f'{kept}; {", ".join(fates)}, and {invented}.' if fates else f'{kept}, and {invented}.'


def _are(count: int) -> str:
    return '1 is' if count == 1 else f'{count} are'


def _counted(share: Estimate, everything: int) -> str:
    return f'{round(share.value * share.count)} of {share.count}' + ' confident' * (share.count < everything)


def _is_close(harm: Harm, limit: float) -> bool:
    """Whether the boxes agree so well that few objects are evidence enough. int8's noise varies more by image."""
    is_unharmed = not (harm.lost or harm.relabelled or harm.invented)
    has_enough = limit < TENTH or harm.images_with_objects >= _CLOSE_IMAGES
    return is_unharmed and has_enough and harm.close >= _CLOSE_SHARE * harm.kept


def _weigh_emptied_images(harm: Harm, limit: float, weighing: Weighing) -> None:
    if len(harm.emptied) > limit / 4 * harm.images_with_objects:
        named = ', '.join(harm.emptied[:3]) + (', ...' if harm.emptied[3:] else '')
        count = f'{len(harm.emptied)} of {harm.images_with_objects} images'
        weighing.fail(f'{count} lose all their objects, which chance does not explain: {named}.', gap=4)


def _weigh_groups(groups: Sequence[LostGroup], limit: float, weighing: Weighing) -> None:
    for group in groups:
        statement = f'{group.lost} of the {group.objects} {group.name} are lost, far more than of the others.'
        least = binomial_interval(group.lost, group.objects)[0]
        if least > max(_GROUP_LOSS, limit) and group.images > 1:
            weighing.fail(statement, gap=group.lost / group.objects / TENTH)
        elif least > limit:
            weighing.doubt(f'{statement} Test on more images that show them.')


def _weigh_cuts(harm: Harm, detections: int, tolerance: Tolerance, weighing: Weighing) -> None:
    boxes = harm.objects + detections
    least = binomial_interval(harm.at_a_cut, boxes)[0]
    statement = f"{harm.at_a_cut} of the two models' {boxes} boxes have no partner, all at a cut in score or rank."
    if least > _TOO_MANY_AT_A_CUT:
        weighing.fail(f'{statement} Rounding does not explain so many.', gap=least / TENTH)
    elif tolerance.max_borderline is not None and harm.at_a_cut > max(tolerance.max_borderline * boxes, 2):
        weighing.doubt(f'{statement} Let the detector keep more boxes, or raise the score threshold.')
    most = max(harm.objects, detections)
    if binomial_interval(abs(harm.faded), most)[0] > _TOO_MANY_AT_A_CUT:
        way = 'fall below' if harm.faded > 0 else 'rise above'
        weighing.fail(f'{abs(harm.faded)} of {most} scores {way} the threshold.', gap=abs(harm.faded) / most / TENTH)


def _weigh_boxes(harm: Harm, tolerance: Tolerance, weighing: Weighing) -> None:
    if harm.box_bias and tolerance.max_box_bias is not None:
        statement = f'The boxes are off in {harm.biased}, all one way, by {harm.box_bias.value:.1%} of their size'
        weighing.drift(harm.box_bias, tolerance.max_box_bias, f'{statement}; {tolerance.max_box_bias:.1%} is allowed.')
    if tolerance.min_mean_iou is None:
        return
    for things, error in (('boxes', harm.overlap_error), ('masks', harm.mask_error)):
        if error:
            statement = f'The {things} are coarse: their mean IoU is {1 - error.value:.3f}'
            weighing.drift(error, 1 - tolerance.min_mean_iou, f'{statement}; it must be {tolerance.min_mean_iou:g}.')


def _weigh_scores(harm: Harm, tolerance: Tolerance, weighing: Weighing) -> None:
    limit = tolerance.max_score_bias
    if limit is None or not harm.score_bias or not harm.score_error:
        return
    way = 'low' if harm.mean_score_change < 0 else 'high'
    statement = f'The scores are too {way}, by {harm.score_bias.value:.3f} on average; {limit:g} is allowed.'
    weighing.drift(harm.score_bias, limit, statement)
    _weigh_score_error('scores', harm.score_error, tolerance, weighing)


def _weigh_score_error(things: str, error: Estimate, tolerance: Tolerance, weighing: Weighing) -> None:
    limit = mean_score_limit(tolerance)
    weighing.drift(error, limit, f'The {things} are off by {error.value:.3f} on average; {limit:g} is allowed.')


def _weigh_points(harm: PointHarm, tolerance: Tolerance, weighing: Weighing, *, are_boxes_close: bool) -> None:
    """Hold keypoints to the limits of the keypoints task, and to the boxes' limit on a shift that is all one way."""
    limit, changed = tolerance.max_loss or 0.0, harm.moved + harm.rescored
    fates = {'are off by over 5% of their object': harm.moved, 'are far off in their score': harm.rescored}
    fate = ', or '.join(fate for fate, count in fates.items() if count) or 'are out of place'
    is_vouched_for = are_boxes_close and (limit < TENTH or not changed)
    weighing.loss(harm.loss, limit, f'{changed} of {harm.points} keypoints {fate}', is_vouched_for=is_vouched_for)
    if harm.bias and tolerance.max_box_bias is not None:
        statement = f"The keypoints are off, all one way, by {harm.bias.value:.1%} of their objects' size"
        weighing.drift(harm.bias, tolerance.max_box_bias, f'{statement}; {tolerance.max_box_bias:.1%} is allowed.')
    if harm.drift:
        most = _point_drift_limit(tolerance)
        statement = f"The keypoints' normalised mean error is {harm.drift.value:.2g}; {most:g} is allowed."
        weighing.task_drift(harm.drift, most, statement, allowed_loss=limit)
    if harm.score_error:
        _weigh_score_error("keypoints' scores", harm.score_error, tolerance, weighing)


def _point_drift_limit(tolerance: Tolerance) -> float:
    """Return ``max_drift``. A detector has no default for it, and takes the keypoints task's at its allowed loss."""
    if tolerance.max_drift is not None:
        return tolerance.max_drift
    return TASK_LIMITS['keypoints']['fp16' if (tolerance.max_loss or 0) < TENTH else 'int8']['max_drift']
