//! Short int8 embeddings of feature vectors, for similarity search and active learning.
//!
//! ```text
//! s[j] = Σ gains[i] · x[i]  over i ≡ j (mod width)       count sketch of the feature vector x
//! z    = unit((s − centre) · projection)                 PCA
//! w[a] = max(z · anchors[a] − t, 0)                      t is the cosine of neighbour k + 1
//! n    = unit(Σ w[a] · neighbourhoods[a])                smoothing over the k nearest anchors
//! e    = int8([unit([0.6 z, n]), extra])                 scaled so that max |e| = 127
//! ```
//!
//! The gains have random signs, so the sketch preserves dot products in expectation (Charikar, Chen
//! and Farach-Colton 2002). Photos of one kind of scene lie on a curved manifold in the PCA space,
//! and n moves each along it. The anchors are the z of the photos that the embedding was fitted to,
//! and a neighbourhood is an anchor that was itself smoothed twice. `extra` holds the caller's own
//! features: class probabilities, or an embedding that is aligned with text.
//!
//! Every function works on the calling thread, and a row's result does not depend on the other rows.

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use safetensors::Dtype;
use veduta_kernels::math::add_scaled;
use veduta_kernels::matmul::{Matrix, PackedMatrix};
use veduta_kernels::{isa, pad_length, pad_rows, require, unpad_rows};

use crate::file::{Array, Tensors};
use crate::{Result, schema};

/// The weight of z beside its smoothed version n.
const SELF_WEIGHT: f32 = 0.6;
const SMOOTHING_ROUNDS: usize = 2;
/// Rows whose cosines with every anchor are held at once, which keeps them in cache.
const ROW_BLOCK_SIZE: usize = 48;
/// The smallest divisor in normalisation, so that a zero row stays zero.
const MIN_DIVISOR: f32 = 1e-12;
/// Far above any gain or centre that a fit gives, and far below overflow.
const MAX_COEFFICIENT: f32 = 1e6;
/// The bound on an element of a unit vector, with a margin for rounding.
const MAX_UNIT_ELEMENT: f32 = 1.001;

/// A fitted map from feature vectors to int8 rows whose cosines are similarities. It is `Sync`.
pub struct Embedding {
    gains: Array<f32>,
    centre: Array<f32>,
    projection: PackedMatrix,
    graph: NeighbourGraph,
    extra_length: usize,
}

impl Embedding {
    /// Validates a saved embedding of vectors of `feature_length` values. Each of its rows ends with
    /// `extra_length` extra features.
    pub fn new(
        saved: &schema::Embedding,
        tensors: &Tensors,
        feature_length: usize,
        extra_length: usize,
    ) -> Result<Self> {
        let read_bounded = |name: &schema::TensorName, shape: &[Option<usize>], limit| {
            let array = tensors.get_array::<f32>(name, shape)?;
            validate_range(&name.name, &array, limit).map(|()| array)
        };
        let gains = read_bounded(&saved.gains, &[Some(feature_length)], MAX_COEFFICIENT)?;
        let centre = read_bounded(&saved.centre, &[None], MAX_COEFFICIENT)?;
        let anchors = read_bounded(&saved.anchors, &[None, None], MAX_UNIT_ELEMENT)?;
        require!(
            !(gains.is_empty() || centre.is_empty() || anchors.is_empty()),
            "the embedding is empty"
        );
        require!(
            centre.len() <= feature_length,
            "the sketch has {} values; expected at most {feature_length}",
            centre.len()
        );
        require!(
            extra_length <= usize::from(u16::MAX),
            "extra_length is {extra_length}; expected at most {}",
            u16::MAX
        );
        let (anchor_count, dimension) = (anchors.tensor().shape()[0], anchors.tensor().shape()[1]);
        let neighbourhoods = read_bounded(
            &saved.neighbourhoods,
            &[Some(anchor_count), Some(dimension)],
            MAX_UNIT_ELEMENT,
        )?;
        let projection = read_projection(&saved.projection, tensors, [centre.len(), dimension])?;
        let anchors = Matrix::from_rows(&anchors, dimension);
        Ok(Self {
            gains,
            centre,
            projection,
            graph: NeighbourGraph::new(anchors, &neighbourhoods, None),
            extra_length,
        })
    }

    /// The number of values in a feature vector.
    pub fn feature_length(&self) -> usize {
        self.gains.len()
    }

    /// The number of values in a count sketch.
    pub fn sketch_width(&self) -> usize {
        self.centre.len()
    }

    /// The number of extra features at the end of an embedding.
    pub fn extra_length(&self) -> usize {
        self.extra_length
    }

    /// The number of values in an embedding.
    pub fn length(&self) -> usize {
        2 * self.graph.dimension() + self.extra_length
    }

    /// Embeds feature vectors, each with one row of `extras`. All three are row-major.
    pub fn embed_batch(&self, vectors: &[f32], extras: &[f32]) -> Result<Vec<i8>> {
        let sketches = compute_count_sketch(vectors, &self.gains, self.sketch_width())?;
        self.embed_sketches(sketches, extras)
    }

    /// [`Self::embed_batch`] from the vectors' count sketches, which a fit already has.
    pub fn embed_sketches(&self, mut sketches: Vec<f32>, extras: &[f32]) -> Result<Vec<i8>> {
        let row_count = count_rows("sketches", &sketches, self.sketch_width())?;
        require!(
            extras.len() == row_count * self.extra_length,
            "extras has {} values; expected {row_count} rows of {}",
            extras.len(),
            self.extra_length
        );
        for sketch in sketches.chunks_exact_mut(self.sketch_width()) {
            for (value, mean) in sketch.iter_mut().zip(self.centre.iter()) {
                *value -= mean;
            }
        }
        let centred = Matrix::from_rows(&sketches, self.sketch_width());
        let mut projected = self.projection.multiply_to_vec(centred);
        normalise_rows(&mut projected, self.graph.dimension());
        let smoothed = self.graph.smooth_over_neighbours(&projected, SELF_WEIGHT)?;
        let mut embeddings = Vec::with_capacity(row_count * self.length());
        for (index, row) in smoothed.chunks(2 * self.graph.dimension()).enumerate() {
            let extra = &extras[index * self.extra_length..][..self.extra_length];
            embeddings.extend(quantise_row(&[row, extra].concat()));
        }
        Ok(embeddings)
    }

    /// Embeds a query that has only extra features, such as a text. If those have unit length, its
    /// cosine with a photo's embedding is that of their extra features, divided by √2.
    pub fn embed_extra(&self, extra: &[f32]) -> Result<Vec<i8>> {
        require!(
            extra.len() == self.extra_length,
            "extra has {} values; expected {}",
            extra.len(),
            self.extra_length
        );
        let mut embedding = vec![0; 2 * self.graph.dimension()];
        embedding.extend(quantise_row(extra));
        Ok(embedding)
    }
}

/// Unit anchor vectors, each with the mean of its own neighbourhood. It is `Sync`.
pub struct NeighbourGraph {
    /// (dimension, anchors).
    transposed_anchors: PackedMatrix,
    /// (anchors, dimension), as [`pad_rows`] lays them out.
    padded_neighbourhoods: Vec<f32>,
    neighbour_count: usize,
}

impl NeighbourGraph {
    /// Smooths each row of `anchors`, of `dimension` values, over its nearest anchors.
    ///
    /// `neighbour_count` is limited to one less than the number of anchors, n. Its default, which
    /// [`Embedding`] uses, is 1.5 √n, but at most n / 10 and at least 1.
    pub fn fit(anchors: &[f32], dimension: usize, neighbour_count: Option<usize>) -> Result<Self> {
        require!(
            count_rows("anchors", anchors, dimension)? > 0,
            "anchors is empty"
        );
        let matrix = Matrix::from_rows(anchors, dimension);
        let mut graph = Self::new(matrix, anchors, neighbour_count);
        let blocks = anchors.chunks(ROW_BLOCK_SIZE * dimension);
        let neighbours: Vec<_> = blocks
            .flat_map(|rows| graph.find_neighbours(rows))
            .collect();
        for _ in 0..SMOOTHING_ROUNDS {
            let smoothed = graph.average_neighbourhoods(&neighbours);
            graph.padded_neighbourhoods = pad_rows(&smoothed, dimension).into_owned();
        }
        Ok(graph)
    }

    /// `anchors` must not be empty, and `neighbourhoods` must have its shape.
    fn new(anchors: Matrix, neighbourhoods: &[f32], neighbour_count: Option<usize>) -> Self {
        let anchor_count = anchors.row_count();
        let default_count = (3 * anchor_count.isqrt() / 2).min(anchor_count / 10).max(1);
        Self {
            transposed_anchors: PackedMatrix::new(anchors.transpose()),
            padded_neighbourhoods: pad_rows(neighbourhoods, anchors.column_count()).into_owned(),
            neighbour_count: neighbour_count
                .unwrap_or(default_count)
                .min(anchor_count - 1),
        }
    }

    /// The number of values in an anchor.
    pub fn dimension(&self) -> usize {
        self.transposed_anchors.depth()
    }

    /// The smoothed anchors: (anchors, dimension).
    pub fn neighbourhoods(&self) -> Vec<f32> {
        unpad_rows(self.padded_neighbourhoods.clone(), self.dimension())
    }

    /// Returns unit([`self_weight` · z, n]) for each unit vector z of `rows`, where n is the weighted
    /// mean of its nearest anchors' neighbourhoods. The result is (rows, 2 · dimension).
    pub fn smooth_over_neighbours(&self, rows: &[f32], self_weight: f32) -> Result<Vec<f32>> {
        let dimension = self.dimension();
        count_rows("rows", rows, dimension)?;
        let mut output = Vec::with_capacity(2 * rows.len());
        for block in rows.chunks(ROW_BLOCK_SIZE * dimension) {
            let means = self.average_neighbourhoods(&self.find_neighbours(block));
            for (row, mean) in block.chunks(dimension).zip(means.chunks(dimension)) {
                output.extend(row.iter().map(|value| self_weight * value));
                output.extend(mean);
            }
        }
        normalise_rows(&mut output, 2 * dimension);
        Ok(output)
    }

    /// Returns each row's nearest anchors, in the order of their indices.
    fn find_neighbours(&self, rows: &[f32]) -> Vec<Vec<Neighbour>> {
        let rows = Matrix::from_rows(rows, self.dimension());
        let cosines = self.transposed_anchors.multiply_to_vec(rows);
        cosines
            .chunks(self.transposed_anchors.column_count())
            .map(|cosines| select_neighbours(cosines, self.neighbour_count))
            .collect()
    }

    /// Returns one unit row for each list of `neighbours`: the weighted sum of their neighbourhoods.
    fn average_neighbourhoods(&self, neighbours: &[Vec<Neighbour>]) -> Vec<f32> {
        let (table, width) = (&self.padded_neighbourhoods, pad_length(self.dimension()));
        let sums = dispatch!(isa::get_level(), simd => sum_rows(simd, table, width, neighbours));
        let mut means = unpad_rows(sums, self.dimension());
        normalise_rows(&mut means, self.dimension());
        means
    }
}

struct Neighbour {
    anchor_index: usize,
    /// The excess of its cosine over that of the nearest anchor outside the neighbourhood.
    weight: f32,
}

/// Returns the anchors with the `count` highest `cosines`, except any that tie with the next one.
fn select_neighbours(cosines: &[f32], count: usize) -> Vec<Neighbour> {
    let mut ranked = cosines.to_vec();
    let threshold = *ranked
        .select_nth_unstable_by(count, |a, b| b.total_cmp(a))
        .1;
    cosines
        .iter()
        .enumerate()
        .filter(|&(_, &cosine)| cosine > threshold)
        .map(|(anchor_index, cosine)| Neighbour {
            anchor_index,
            weight: cosine - threshold,
        })
        .collect()
}

/// The product of the sparse matrix `neighbours` with `table`, whose rows have `width` values.
#[simd]
fn sum_rows<S: Simd>(
    simd: S,
    table: &[f32],
    width: usize,
    neighbours: &[Vec<Neighbour>],
) -> Vec<f32> {
    let mut sums = vec![0.0; neighbours.len() * width];
    for (sum, row_neighbours) in sums.chunks_exact_mut(width).zip(neighbours) {
        for neighbour in row_neighbours {
            let row = &table[neighbour.anchor_index * width..][..width];
            add_scaled(simd, sum, neighbour.weight, row);
        }
    }
    sums
}

/// Multiplies each row of `vectors` by `gains`, and sums the values whose indices are equal modulo
/// `width`. The result is (rows, `width`), and `width` is at most the length of `gains`.
pub fn compute_count_sketch(vectors: &[f32], gains: &[f32], width: usize) -> Result<Vec<f32>> {
    let row_count = count_rows("vectors", vectors, gains.len())?;
    require!(
        (1..=gains.len()).contains(&width),
        "the sketch's width is {width}; expected 1 to {}",
        gains.len()
    );
    let mut sketches = vec![0.0; row_count * width];
    for (sketch, vector) in sketches.chunks_mut(width).zip(vectors.chunks(gains.len())) {
        for (values, gains) in vector.chunks(width).zip(gains.chunks(width)) {
            for ((sum, value), gain) in sketch.iter_mut().zip(values).zip(gains) {
                *sum += value * gain;
            }
        }
    }
    Ok(sketches)
}

fn count_rows(name: &str, values: &[f32], row_length: usize) -> Result<usize> {
    require!(
        row_length > 0 && values.len().is_multiple_of(row_length),
        "{name} has {} values; expected rows of {row_length}",
        values.len()
    );
    Ok(values.len() / row_length)
}

fn normalise_rows(rows: &mut [f32], row_length: usize) {
    for row in rows.chunks_mut(row_length) {
        let norm = sum_squares(row).sqrt().max(MIN_DIVISOR);
        row.iter_mut().for_each(|value| *value /= norm);
    }
}

/// Pairwise summation in NumPy's order, which is the same on every instruction set. Saved indexes
/// were embedded with it, so a photo gets the same bytes now as then.
fn sum_squares(values: &[f32]) -> f32 {
    if values.len() > 128 {
        let (left, right) = values.split_at(values.len() / 16 * 8);
        return sum_squares(left) + sum_squares(right);
    }
    let (chunks, remainder) = values.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for chunk in chunks {
        for lane in 0..8 {
            sums[lane] += chunk[lane] * chunk[lane];
        }
    }
    let [a, b, c, d, e, f, g, h] = sums;
    let total = ((a + b) + (c + d)) + ((e + f) + (g + h));
    remainder
        .iter()
        .fold(total, |sum, value| sum + value * value)
}

/// Scales `row` so that its largest magnitude is 127, and rounds it.
fn quantise_row(row: &[f32]) -> impl Iterator<Item = i8> {
    let max_magnitude = row
        .iter()
        .map(|value| value.abs())
        .fold(MIN_DIVISOR, f32::max);
    let scale = 127.0 / max_magnitude;
    row.iter()
        .map(move |value| (value * scale).round_ties_even() as i8)
}

/// Reads and packs an f16 matrix of `shape`, whose values must be within ±1.
fn read_projection(
    schema::TensorName { name }: &schema::TensorName,
    tensors: &Tensors,
    shape: [usize; 2],
) -> Result<PackedMatrix> {
    let tensor = tensors.get(name)?;
    require!(
        tensor.dtype() == Dtype::F16 && tensor.shape() == shape,
        "{name} has dtype {:?} and shape {:?}; expected F16 and {shape:?}",
        tensor.dtype(),
        tensor.shape()
    );
    let values: Vec<_> = (tensor.bytes().as_chunks().0.iter())
        .map(|&bytes| decode_f16(u16::from_le_bytes(bytes)))
        .collect();
    validate_range(name, &values, 1.0)?;
    Ok(PackedMatrix::new(Matrix::from_rows(&values, shape[1])))
}

/// Exact for finite values. Infinity and NaN get magnitudes of at least 2¹⁶.
fn decode_f16(bits: u16) -> f32 {
    /// 2¹¹², the difference between the exponent biases of f32 and f16.
    const EXPONENT_SCALE: f32 = f32::from_bits((127 + 112) << 23);
    let bits = u32::from(bits);
    f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * EXPONENT_SCALE
}

fn validate_range(name: &str, values: &[f32], limit: f32) -> Result<()> {
    // `fold` vectorises, unlike the short-circuiting `all`.
    require!(
        values
            .iter()
            .fold(true, |is_valid, value| is_valid & (value.abs() <= limit)),
        "{name} has a value outside ±{limit}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;
    use crate::file::Tensor;

    const FEATURE_LENGTH: usize = 50;
    const SKETCH_WIDTH: usize = 17;
    const DIMENSION: usize = 5;
    const ANCHOR_COUNT: usize = 70;
    /// The default for `ANCHOR_COUNT` anchors.
    const NEIGHBOUR_COUNT: usize = 7;
    const EXTRA_LENGTH: usize = 3;

    /// Returns `count` pseudo-random values within ±1.
    fn generate_values(count: usize, seed: usize) -> Vec<f32> {
        let indices = (0..count).map(|index| (index + 1000 * seed) as f64);
        indices.map(|index| (index * index).sin() as f32).collect()
    }

    fn generate_unit_rows(row_count: usize, dimension: usize, seed: usize) -> Vec<f32> {
        let values = generate_values(row_count * dimension, seed);
        values
            .chunks(dimension)
            .flat_map(normalise_plainly)
            .collect()
    }

    fn compute_dot(left: &[f32], right: &[f32]) -> f32 {
        left.iter().zip(right).map(|(a, b)| a * b).sum()
    }

    fn normalise_plainly(row: &[f32]) -> Vec<f32> {
        let norm = compute_dot(row, row).sqrt().max(1e-12);
        row.iter().map(|value| value / norm).collect()
    }

    /// The reference for n: it sorts all cosines, and uses dense weights.
    fn average_plainly(row: &[f32], anchors: &[f32], values: &[f32], count: usize) -> Vec<f32> {
        let anchors = anchors.chunks(row.len());
        let cosines: Vec<_> = anchors.map(|anchor| compute_dot(anchor, row)).collect();
        let mut sorted = cosines.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let mut sum = vec![0.0; row.len()];
        for (index, value) in values.iter().enumerate() {
            sum[index % row.len()] += (cosines[index / row.len()] - sorted[count]).max(0.0) * value;
        }
        normalise_plainly(&sum)
    }

    fn concatenate_plainly(row: &[f32], self_weight: f32, mean: &[f32]) -> Vec<f32> {
        let scaled: Vec<_> = row.iter().map(|value| self_weight * value).collect();
        normalise_plainly(&[&scaled, mean].concat())
    }

    fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.iter().zip(expected) {
            assert!(
                (actual - expected).abs() <= tolerance,
                "{actual} != {expected}"
            );
        }
    }

    fn create_f16_tensor(bits: &[u16], shape: &[usize]) -> Tensor {
        Tensor::from_bytes(Dtype::F16, shape.to_vec(), bytemuck::cast_slice(bits))
    }

    /// Returns f16 values of both signs, with magnitudes from 1/8 to 1.
    fn generate_projection_bits() -> Vec<u16> {
        let values = generate_values(SKETCH_WIDTH * DIMENSION, 3).into_iter();
        values
            .map(|value| u16::from(value < 0.0) << 15 | (0x3000 + (value.abs() * 3072.0) as u16))
            .collect()
    }

    fn create_tensors() -> Tensors {
        let create_vector = |length, seed| Tensor::new(&generate_values(length, seed), &[length]);
        let create_rows = |seed| {
            let rows = generate_unit_rows(ANCHOR_COUNT, DIMENSION, seed);
            Tensor::new(&rows, &[ANCHOR_COUNT, DIMENSION])
        };
        let projection = create_f16_tensor(&generate_projection_bits(), &[SKETCH_WIDTH, DIMENSION]);
        let tensors = [
            ("gains", create_vector(FEATURE_LENGTH, 1)),
            ("centre", create_vector(SKETCH_WIDTH, 2)),
            ("projection", projection),
            ("anchors", create_rows(4)),
            ("neighbourhoods", create_rows(5)),
        ];
        Tensors(tensors.map(|(name, tensor)| (name.into(), tensor)).into())
    }

    fn load_embedding(tensors: &Tensors) -> Result<Embedding> {
        let names = ["gains", "centre", "projection", "anchors", "neighbourhoods"];
        let fields =
            serde_json::Value::from_iter(names.map(|name| (name, json!({"$tensor": name}))));
        let saved = schema::Embedding::deserialize(fields).unwrap();
        Embedding::new(&saved, tensors, FEATURE_LENGTH, EXTRA_LENGTH)
    }

    /// The module's equations for the tensors of `create_tensors`, without the final rounding.
    fn embed_plainly(vector: &[f32], extra: &[f32]) -> Vec<f32> {
        let mut sketch: Vec<_> = generate_values(SKETCH_WIDTH, 2)
            .iter()
            .map(|mean| -mean)
            .collect();
        for (index, gain) in generate_values(FEATURE_LENGTH, 1).iter().enumerate() {
            sketch[index % SKETCH_WIDTH] += gain * vector[index];
        }
        let mut projected = [0.0; DIMENSION];
        for (index, bits) in generate_projection_bits().into_iter().enumerate() {
            projected[index % DIMENSION] += sketch[index / DIMENSION] * decode_f16(bits);
        }
        let projected = normalise_plainly(&projected);
        let [anchors, values] =
            [4, 5].map(|seed| generate_unit_rows(ANCHOR_COUNT, DIMENSION, seed));
        let mean = average_plainly(&projected, &anchors, &values, NEIGHBOUR_COUNT);
        let row = [&concatenate_plainly(&projected, 0.6, &mean), extra].concat();
        let max_magnitude = row.iter().fold(0.0, |max, value| value.abs().max(max));
        row.iter()
            .map(|value| 127.0 * value / max_magnitude)
            .collect()
    }

    #[test]
    fn embed_batch_matches_the_reference_and_is_invariant_to_the_batch() {
        let embedding = load_embedding(&create_tensors()).unwrap();
        let row_count = ROW_BLOCK_SIZE + 5;
        let vectors = generate_values(row_count * FEATURE_LENGTH, 6);
        let extras = generate_values(row_count * EXTRA_LENGTH, 7);
        let batch = embedding.embed_batch(&vectors, &extras).unwrap();
        assert_eq!(batch.len(), row_count * embedding.length());
        let inputs = vectors
            .chunks(FEATURE_LENGTH)
            .zip(extras.chunks(EXTRA_LENGTH));
        for (row, (vector, extra)) in batch.chunks(embedding.length()).zip(inputs) {
            assert_eq!(row, embedding.embed_batch(vector, extra).unwrap());
            let actual: Vec<_> = row.iter().map(|&value| f32::from(value)).collect();
            assert_close(&actual, &embed_plainly(vector, extra), 0.51);
        }
    }

    #[test]
    fn neighbour_graph_matches_the_reference() {
        for (anchor_count, dimension, count) in [(1, 1, 0), (2, 3, 1), (60, 16, 7), (130, 150, 14)]
        {
            let anchors = generate_unit_rows(anchor_count, dimension, 8);
            let mut expected = anchors.clone();
            for _ in 0..2 {
                expected = (anchors.chunks(dimension))
                    .flat_map(|anchor| average_plainly(anchor, &anchors, &expected, count))
                    .collect();
            }
            let graph = NeighbourGraph::fit(&anchors, dimension, Some(count)).unwrap();
            assert_close(&graph.neighbourhoods(), &expected, 1e-4);
            let row = generate_unit_rows(1, dimension, 9);
            let mean = average_plainly(&row, &anchors, &expected, count);
            let actual = graph.smooth_over_neighbours(&row, 1.2).unwrap();
            assert_close(&actual, &concatenate_plainly(&row, 1.2, &mean), 1e-4);
        }
    }

    #[test]
    fn embed_extra_is_zero_outside_the_extra_features() {
        let embedding = load_embedding(&create_tensors()).unwrap();
        let row = embedding.embed_extra(&[0.5, -0.25, 0.0]).unwrap();
        assert_eq!(row, [&[0; 2 * DIMENSION][..], &[127, -64, 0]].concat());
    }

    #[test]
    fn decode_f16_is_exact_and_puts_non_finite_values_out_of_range() {
        let decoded = [0, 0x0001, 0x3555, 0x3c00, 0xc000, 0x7bff].map(decode_f16);
        assert_eq!(
            decoded,
            [0.0, 1.0 / 16_777_216.0, 1365.0 / 4096.0, 1.0, -2.0, 65504.0]
        );
        assert!(
            [0x7c00, 0xfc00, 0x7e00]
                .iter()
                .all(|&bits| decode_f16(bits).abs() > 65504.0)
        );
    }

    #[test]
    fn invalid_tensors_are_rejected() {
        for (name, tensor) in create_tensors().0 {
            let (shape, count) = (tensor.shape(), tensor.shape().iter().product());
            let replacements = [
                Tensor::new(&vec![f32::NAN; count], shape),
                Tensor::new(&vec![f32::MAX; count], shape),
                Tensor::new(&vec![0i32; count], shape),
                Tensor::new(&vec![0f32; count + 1], &[count + 1]),
                Tensor::new::<f32>(&[], &[0]),
                Tensor::new::<f32>(&[], &[0, DIMENSION]),
                Tensor::new::<f32>(&[], &[1 << 40, 0]),
                create_f16_tensor(&vec![0x7e00; count], shape),
            ];
            for replacement in replacements {
                let mut tensors = create_tensors();
                tensors.0.insert(name.clone(), replacement);
                assert!(load_embedding(&tensors).is_err(), "{name} was accepted");
            }
        }
    }

    #[test]
    fn invalid_arguments_are_rejected_and_non_finite_ones_do_not_panic() {
        let embedding = load_embedding(&create_tensors()).unwrap();
        let extra = [0.0; EXTRA_LENGTH];
        assert!(
            embedding
                .embed_batch(&[0.0; FEATURE_LENGTH + 1], &extra)
                .is_err()
        );
        assert!(embedding.embed_batch(&[0.0; FEATURE_LENGTH], &[]).is_err());
        assert!(embedding.embed_extra(&[]).is_err());
        assert!(embedding.embed_batch(&[], &[]).unwrap().is_empty());
        for value in [f32::NAN, f32::INFINITY, f32::MAX] {
            assert!(
                embedding
                    .embed_batch(&[value; FEATURE_LENGTH], &extra)
                    .is_ok()
            );
        }
        assert!(compute_count_sketch(&[1.0], &[1.0], 0).is_err());
        assert!(compute_count_sketch(&[1.0], &[1.0], usize::MAX).is_err());
        assert!(NeighbourGraph::fit(&[], 3, None).is_err());
        assert!(NeighbourGraph::fit(&[], 0, None).is_err());
        assert!(NeighbourGraph::fit(&[1.0], 1, Some(usize::MAX)).is_ok());
    }
}
