//! Rasterises weighted boxes into a pixel map with the same sum.

use veduta_kernels::{Result, require};

const MAX_PIXEL_COUNT: usize = 1 << 30;

/// Returns a row-major `height × width` map in which each of `values` is distributed uniformly over
/// its box. A box is left, top, right and bottom in fractions of the map, and is rounded to an
/// integer number of pixels, at least one.
pub fn paint_boxes(
    boxes: &[[f32; 4]],
    values: &[f32],
    width: usize,
    height: usize,
) -> Result<Vec<f32>> {
    require!(
        boxes.len() == values.len(),
        "there are {} boxes and {} values; expected equal counts",
        boxes.len(),
        values.len()
    );
    require!(
        (1..=MAX_PIXEL_COUNT).contains(&width.saturating_mul(height)),
        "cannot paint a {width}×{height} map; expected 1 to {MAX_PIXEL_COUNT} pixels"
    );
    let to_pixel_range = |start_fraction: f32, end_fraction: f32, length: usize| {
        let round_to_pixel = |fraction: f32| (fraction * length as f32 + 0.5) as usize;
        let start = round_to_pixel(start_fraction).min(length - 1);
        (start, round_to_pixel(end_fraction).clamp(start + 1, length))
    };
    // A box adds its density at its top row and subtracts it below its bottom row. Rows without
    // such an event are copies of the previous row.
    let mut events = vec![vec![]; height + 1];
    for (&[left, top, right, bottom], &value) in boxes.iter().zip(values) {
        let ((left, right), (top, bottom)) = (
            to_pixel_range(left, right, width),
            to_pixel_range(top, bottom, height),
        );
        let density = f64::from(value) / ((right - left) * (bottom - top)) as f64;
        events[top].push((left, right, density));
        events[bottom].push((left, right, -density));
    }
    let (mut differences, mut row, mut map) = (
        vec![0.0; width + 1],
        vec![0.0; width],
        Vec::with_capacity(width * height),
    );
    for row_events in &events[..height] {
        for &(left, right, density) in row_events {
            differences[left] += density;
            differences[right] -= density;
        }
        if !row_events.is_empty() {
            let mut prefix_sum = 0.0;
            for (pixel, difference) in row.iter_mut().zip(&differences) {
                prefix_sum += difference;
                *pixel = prefix_sum as f32;
            }
        }
        map.extend_from_slice(&row);
    }
    Ok(map)
}
