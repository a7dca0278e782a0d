//! Greedy non-maximum suppression. Boxes are left, top, right, bottom.

use fearless_simd::dispatch;
use veduta_kernels::isa;
use veduta_kernels::math::find_argmax;

/// Returns the indices of up to `limit` boxes in descending order of score, skipping any whose
/// intersection over union with a selected box exceeds `max_overlap`. Boxes that score −∞ are never
/// selected.
pub fn suppress_non_maxima(
    boxes: &[[f32; 4]],
    scores: &[f32],
    max_overlap: f32,
    limit: usize,
) -> Vec<usize> {
    let mut remaining_scores = scores[..scores.len().min(boxes.len())].to_vec();
    let mut selected: Vec<usize> = vec![];
    // `limit` is small, so repeated SIMD searches are faster than sorting.
    while selected.len() < limit {
        let best = dispatch!(isa::get_level(), simd => find_argmax(simd, &remaining_scores));
        let Some(best) = best.filter(|&best| remaining_scores[best] > f32::NEG_INFINITY) else {
            break;
        };
        remaining_scores[best] = f32::NEG_INFINITY;
        if !selected
            .iter()
            .any(|&other| exceeds_overlap(boxes[best], boxes[other], max_overlap))
        {
            selected.push(best);
        }
    }
    selected
}

fn exceeds_overlap(a: [f32; 4], b: [f32; 4], max_overlap: f32) -> bool {
    let compute_area =
        |[left, top, right, bottom]: [f32; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
    let intersection = compute_area([
        a[0].max(b[0]),
        a[1].max(b[1]),
        a[2].min(b[2]),
        a[3].min(b[3]),
    ]);
    intersection > max_overlap * (compute_area(a) + compute_area(b) - intersection)
}
