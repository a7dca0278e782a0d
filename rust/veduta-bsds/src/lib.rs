//! The boundary benchmark of BSDS500 (Arbeláez, Maire, Fowlkes and Malik 2011).
//!
//! At each threshold the map is binarised, thinned, and matched one-to-one to each annotator's
//! boundaries. A pair may be at most d = 0.0075 × the diagonal apart, and the matching minimises
//! the total distance plus 100 d for each unmatched pixel. The official program finds that
//! matching approximately and at random; this one is exact.

mod matching;
mod thinning;

use rayon::prelude::*;
use veduta_kernels::{Monitor, Result, require};

use matching::BipartiteGraph;
pub use thinning::thin_lines;

/// The maximum distance between matched pixels, as a fraction of the diagonal.
pub const TOLERANCE: f64 = 0.0075;

/// The maximum side of a map. The tolerance, and so the work per pixel, grows with the side.
pub const MAX_SIDE: usize = 8192;

/// The integer cost of an edge at the maximum distance. Shorter edges scale linearly.
const MAX_EDGE_COST: f64 = 10_000.0;

/// The numerators and denominators of precision and recall, for one map at one threshold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MatchCounts {
    /// Matched ground-truth pixels, summed over annotators.
    pub recalled: usize,
    /// All ground-truth pixels, summed over annotators.
    pub annotated: usize,
    /// Predicted pixels that are matched for at least one annotator.
    pub correct: usize,
    /// All predicted pixels, after thinning.
    pub predicted: usize,
}

/// Compares `map ≥ level` with the annotators' boundaries, for each level.
///
/// `truth` holds one plane of the map's size per annotator, non-zero on boundaries. If `monitor` is
/// cancelled, the result is unspecified.
pub fn count_matches(
    map: &[u8],
    width: usize,
    truth: &[u8],
    levels: &[u8],
    monitor: &Monitor,
) -> Result<Vec<MatchCounts>> {
    require!(
        width > 0 && !map.is_empty() && map.len().is_multiple_of(width),
        "the map is empty or not rectangular"
    );
    require!(
        !truth.is_empty() && truth.len().is_multiple_of(map.len()),
        "the ground truth's size differs from the map's"
    );
    require!(
        width.max(map.len() / width) <= MAX_SIDE,
        "the map is more than {MAX_SIDE} pixels long"
    );
    let disc = SearchDisc::new(width, map.len() / width);
    let annotators: Vec<Vec<usize>> = truth
        .chunks(map.len())
        .map(|plane| disc.find_positions(plane))
        .collect();
    let count_at_level = |&level: &u8| {
        if monitor.is_cancelled() {
            return MatchCounts::default();
        }
        let mut predicted: Vec<u8> = map.iter().map(|&value| u8::from(value >= level)).collect();
        thin_lines(&mut predicted, width);
        count_threshold_matches(
            &disc,
            &disc.find_positions(&predicted),
            &annotators,
            monitor,
        )
    };
    Ok(levels
        .par_iter()
        .with_max_len(1)
        .map(count_at_level)
        .collect())
}

fn count_threshold_matches(
    disc: &SearchDisc,
    predicted: &[usize],
    annotators: &[Vec<usize>],
    monitor: &Monitor,
) -> MatchCounts {
    // For each position, the number of predicted pixels before it.
    let mut ranks = Vec::with_capacity(disc.padded_area + 1);
    for (index, &position) in predicted.iter().chain([&disc.padded_area]).enumerate() {
        ranks.resize(position + 1, index as u32);
    }
    let mut counts = MatchCounts {
        predicted: predicted.len(),
        ..MatchCounts::default()
    };
    let mut is_matched = vec![false; predicted.len()];
    for boundary in annotators {
        let mut graph = BipartiteGraph::new(predicted.len());
        for &position in boundary {
            let edges = disc.chords.iter().flat_map(|(offset, costs)| {
                let start = position.wrapping_add_signed(*offset);
                let indices = ranks[start]..ranks[start + costs.len()];
                indices.map(move |index| (index, costs[predicted[index as usize] - start]))
            });
            graph.push_row(edges);
            if monitor.is_cancelled() {
                return counts;
            }
        }
        // A match avoids the penalty of 100 d for each of its two pixels.
        for (_, index) in graph.find_min_cost_matching(200 * MAX_EDGE_COST as i32, monitor) {
            is_matched[index] = true;
            counts.recalled += 1;
        }
        counts.annotated += boundary.len();
    }
    counts.correct = is_matched.iter().filter(|&&matched| matched).count();
    counts
}

/// The offsets from a pixel to its candidate matches, on a plane padded to contain all of them.
struct SearchDisc {
    width: usize,
    padding: usize,
    padded_area: usize,
    /// For each row of the disc, the offset of its first pixel and the costs of all its pixels.
    chords: Vec<(isize, Vec<i32>)>,
}

impl SearchDisc {
    fn new(width: usize, height: usize) -> Self {
        let radius = TOLERANCE * (width as f64).hypot(height as f64);
        let padding = radius as usize;
        let stride = width + 2 * padding;
        let max_offset = padding as isize;
        let build_chord = |dy: isize| {
            let relative_distances =
                (-max_offset..=max_offset).map(|dx| (dx as f64).hypot(dy as f64) / radius);
            let inside = relative_distances.filter(|&distance| distance <= 1.0);
            let costs: Vec<i32> = inside
                .map(|distance| (distance * MAX_EDGE_COST).round() as i32)
                .collect();
            (dy * stride as isize - costs.len() as isize / 2, costs)
        };
        Self {
            width,
            padding,
            padded_area: stride * (height + 2 * padding),
            chords: (-max_offset..=max_offset).map(build_chord).collect(),
        }
    }

    /// Returns the positions of the non-zero pixels of `plane` on the padded plane.
    fn find_positions(&self, plane: &[u8]) -> Vec<usize> {
        let mut positions = Vec::new();
        for (y, row) in plane.chunks(self.width).enumerate() {
            let start = (y + self.padding) * (self.width + 2 * self.padding) + self.padding;
            positions.extend((0..row.len()).filter(|&x| row[x] != 0).map(|x| start + x));
        }
        positions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw_vertical_lines(columns: &[usize]) -> Vec<u8> {
        let compute_pixel = |index: usize| 255 * u8::from(columns.contains(&(index % 400)));
        (0..400 * 300).map(compute_pixel).collect()
    }

    fn count_line_matches(predicted: &[usize], truth: &[u8]) -> [usize; 4] {
        let map = draw_vertical_lines(predicted);
        let counts = count_matches(&map, 400, truth, &[1], &Monitor::default()).unwrap()[0];
        [
            counts.recalled,
            counts.annotated,
            counts.correct,
            counts.predicted,
        ]
    }

    #[test]
    fn pixels_match_only_within_the_tolerance() {
        // The diagonal is 500, so the tolerance is 3.75 pixels.
        assert_eq!(
            count_line_matches(&[3], &draw_vertical_lines(&[0])),
            [300; 4]
        );
        assert_eq!(
            count_line_matches(&[4], &draw_vertical_lines(&[0])),
            [0, 300, 0, 300]
        );
    }

    #[test]
    fn doubled_line_has_half_precision_unless_annotators_differ() {
        assert_eq!(
            count_line_matches(&[48, 51], &draw_vertical_lines(&[50])),
            [300, 300, 300, 600]
        );
        let both = [draw_vertical_lines(&[49]), draw_vertical_lines(&[50])].concat();
        assert_eq!(count_line_matches(&[48, 51], &both), [600; 4]);
    }
}
