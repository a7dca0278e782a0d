//! Compares the kernels with scalar reference implementations, on every instruction set.

use fearless_simd::{dispatch, f32x16, prelude::*};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use veduta_kernels::int8::{
    DEPTH_STEP, Int8Matrix, MAX_ACTIVATION, QuantisedRows, add_lower_quantised_gram,
};
use veduta_kernels::matmul::{Matrix, PackedMatrix, compute_gram, matmul, mirror_lower_triangle};
use veduta_kernels::{isa, math, pad_length, pad_rows, rows, unpad_rows};

fn generate_noise(count: usize, seed: u32) -> Vec<f32> {
    let hash = |index: u32| {
        (index ^ seed)
            .wrapping_mul(0x9E37_79B1)
            .rotate_left(13)
            .wrapping_mul(0x85EB_CA6B)
    };
    (0..count as u32)
        .map(|index| hash(index) as i32 as f32 / i32::MAX as f32)
        .collect()
}

fn compute_reference_element(left: Matrix, right: Matrix, row: usize, column: usize) -> f32 {
    (0..left.column_count())
        .map(|step| left.get(row, step) * right.get(step, column))
        .sum()
}

fn multiply_on_each_level(matrix: &Int8Matrix, rows: QuantisedRows) -> Vec<Vec<f32>> {
    let compute_product = || {
        let mut output = vec![f32::NAN; rows.starts.len() * matrix.padded_column_count()];
        matrix.multiply(rows, 0..matrix.padded_column_count(), &mut output);
        output
    };
    isa::detect_levels()
        .into_iter()
        .map(|level| isa::with_level(level, compute_product))
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn packed_product_matches_reference(row_count in 0..20usize, depth in 0..40usize, column_count in 1..90usize, seed: u32) {
        let (left_values, right_values) = (generate_noise(row_count * depth, seed), generate_noise(depth * column_count, !seed));
        let left = Matrix::new(&left_values, depth, row_count).unwrap().transpose();
        let right = Matrix::new(&right_values, depth, column_count).unwrap();
        for level in isa::detect_levels() {
            let mut output = vec![f32::NAN; row_count * pad_length(column_count)];
            isa::with_level(level, || PackedMatrix::new(right).multiply(left, &mut output));
            for (row, column) in (0..row_count).flat_map(|row| (0..column_count).map(move |column| (row, column))) {
                prop_assert!((output[row * pad_length(column_count) + column] - compute_reference_element(left, right, row, column)).abs() < 1e-4);
            }
        }
    }

    #[test]
    fn quantised_gram_is_exact_for_representable_rows(row_count in 1..120usize, row_length in 1..70usize, is_saturated: bool, seed: u32) {
        let quantise_value = |value: &f32| if is_saturated { 45.0 } else { (value * 45.0).round() };
        let mut rows: Vec<_> = generate_noise(row_count * row_length, seed).iter().map(quantise_value).collect();
        rows.chunks_mut(row_length).for_each(|row| row[0] = -45.0);
        let matrix = Matrix::from_rows(&rows, row_length);
        for level in isa::detect_levels() {
            let mut square = vec![1.0; row_count * row_count];
            isa::with_level(level, || add_lower_quantised_gram(&rows, row_length, &mut square));
            for (row, column) in (0..row_count).flat_map(|row| (0..=row).map(move |column| (row, column))) {
                prop_assert_eq!(square[row * row_count + column], 1.0 + compute_reference_element(matrix, matrix.transpose(), row, column));
            }
        }
    }

    #[test]
    fn int8_product_matches_reference_and_is_identical_across_instruction_sets(
        row_count in 1..15usize, segment_count in 1..4usize, segment_length in 1..50usize, column_count in 1..90usize, zero in 0..=MAX_ACTIVATION, seed: u32,
    ) {
        let weights = generate_noise(segment_count * segment_length * column_count, seed);
        let right = Matrix::new(&weights, segment_count * segment_length, column_count).unwrap();
        let bytes: Vec<u8> = generate_noise(400, !seed).iter().map(|value| (value.abs() * 127.0) as u8).collect();
        let starts: Vec<u32> = (0..row_count as u32).map(|row| row * 7).collect();
        let rows = QuantisedRows { bytes: &bytes, starts: &starts, segment_stride: 61, zero_point: zero };
        let products = multiply_on_each_level(&Int8Matrix::new(right, segment_count), rows);
        prop_assert!(products.iter().all(|product| product == &products[0]));
        for (row, &start) in starts.iter().enumerate() {
            let values: Vec<f32> = (0..segment_count * segment_length)
                .map(|index| f32::from(bytes[start as usize + index / segment_length * 61 + index % segment_length]) - f32::from(zero))
                .collect();
            let tolerance = 0.04 * values.iter().map(|value| value * value).sum::<f32>().sqrt();
            for column in 0..column_count {
                let expected = compute_reference_element(Matrix::from_rows(&values, values.len()), right, 0, column);
                prop_assert!((products[0][row * pad_length(column_count) + column] - expected).abs() <= tolerance);
            }
        }
    }

    #[test]
    fn reductions_match_reference(count in 0..100usize, seed: u32) {
        let (a, b) = (generate_noise(count, seed), generate_noise(count, !seed));
        let max = a.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        for level in isa::detect_levels() {
            let dot = dispatch!(level, simd => math::dot(simd, &a, &b));
            prop_assert!((dot - a.iter().zip(&b).map(|(a, b)| a * b).sum::<f32>()).abs() < 1e-4);
            prop_assert_eq!(dispatch!(level, simd => math::find_argmax(simd, &a)), a.iter().position(|&value| value == max));
        }
    }
}

#[test]
fn int8_product_does_not_overflow_at_maximum_activation() {
    for sign in [1.0, -1.0] {
        let weights = [sign; 4 * DEPTH_STEP];
        let matrix = Int8Matrix::new(Matrix::from_rows(&weights, 1), 1);
        let rows = QuantisedRows {
            bytes: &[MAX_ACTIVATION; 4 * DEPTH_STEP],
            starts: &[0],
            segment_stride: 0,
            zero_point: 0,
        };
        for product in multiply_on_each_level(&matrix, rows) {
            assert!((product[0] / (sign * 127.0 * 64.0) - 1.0).abs() < 0.02);
        }
    }
}

#[test]
fn blocked_products_are_invariant_to_thread_count() {
    let values = generate_noise(600 * 300, 3);
    let rows = Matrix::from_rows(&values, 300);
    let build_pool = |thread_count| {
        rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .build()
            .unwrap()
    };
    let product = build_pool(1).install(|| matmul(rows, rows.transpose()).unwrap());
    assert!(product == build_pool(3).install(|| compute_gram(rows)));
    for (row, column) in [(0, 599), (599, 0), (300, 257), (513, 513)] {
        assert!(
            (product[row * 600 + column]
                - compute_reference_element(rows, rows.transpose(), row, column))
            .abs()
                < 1e-3
        );
    }
}

#[test]
fn exponential_and_logarithm_are_accurate() {
    for level in isa::detect_levels() {
        for x in generate_noise(2000, 5)
            .into_iter()
            .map(|value| value * 99.0)
        {
            let power = dispatch!(level, simd => math::exp2(f32x16::splat(simd, x))[0]);
            assert!(
                (f64::from(power) / f64::from(x).exp2() - 1.0).abs() < 3e-7,
                "2^{x}"
            );
            let logarithm = dispatch!(level, simd => math::log2(f32x16::splat(simd, power))[0]);
            assert!(
                (logarithm - power.log2()).abs() <= 3e-7 * x.abs().max(1.0),
                "log2 {power}"
            );
        }
    }
}

#[test]
fn int8_cosines_match_reference() {
    let matrix: Vec<i8> = generate_noise(5 * 207, 9)
        .iter()
        .map(|value| (value * 128.0) as i8)
        .collect();
    let dot = |a: &[i8], b: &[i8]| {
        a.iter()
            .zip(b)
            .map(|(&a, &b)| f32::from(a) * f32::from(b))
            .sum::<f32>()
    };
    let query = &matrix[..207];
    for level in isa::detect_levels() {
        for (row, cosine) in matrix.chunks(207).zip(isa::with_level(level, || {
            rows::compute_cosines(&matrix, query)
        })) {
            assert!(
                (cosine - dot(row, query) / (dot(row, row) * dot(query, query)).sqrt()).abs()
                    < 1e-6
            );
        }
    }
}

#[test]
fn row_products_match_reference_for_any_batch() {
    for length in [1, 15, 16, 17, 4096, 9001] {
        let (values, matrix) = (generate_noise(3 * length, 1), generate_noise(5 * length, 2));
        let vectors: Vec<_> = values.chunks(length).collect();
        for level in isa::detect_levels() {
            let compute_products =
                |vectors| isa::with_level(level, || rows::compute_row_products(vectors, &matrix));
            let batch_products = compute_products(&vectors);
            assert_eq!(batch_products.len(), 15);
            for (index, &product) in batch_products.iter().enumerate() {
                let pairs = vectors[index / 5].iter().zip(&matrix[index % 5 * length..]);
                let expected: f64 = pairs
                    .map(|(&left, &right)| f64::from(left) * f64::from(right))
                    .sum();
                assert!((f64::from(product) - expected).abs() < 1e-6 * length as f64);
            }
            assert_eq!(compute_products(&vectors[2..]), batch_products[10..]);
            assert!(compute_products(&[]).is_empty());
        }
    }
}

#[test]
fn quantised_row_products_match_reference_for_any_batch() {
    for length in [1usize, 255, 256, 257, 2000] {
        let values = generate_noise(5 * length, 1);
        let block_count = length.div_ceil(rows::QUANTISATION_BLOCK_SIZE);
        let vectors: Vec<_> = values.chunks(length).collect();
        let quantised: Vec<_> = generate_noise(3 * length, 2)
            .iter()
            .map(|value| (value * 127.0) as i8)
            .collect();
        let scales: Vec<_> = generate_noise(3 * block_count, 3)
            .iter()
            .map(|value| value / 127.0)
            .collect();
        for level in isa::detect_levels() {
            let compute_products = |vectors| {
                isa::with_level(level, || {
                    rows::compute_quantised_row_products(vectors, &quantised, &scales)
                })
            };
            let batch_products = compute_products(&vectors);
            for (index, &product) in batch_products.iter().enumerate() {
                let row = index % 3;
                let get_weight = |column: usize| {
                    f32::from(quantised[row * length + column])
                        * scales[row * block_count + column / rows::QUANTISATION_BLOCK_SIZE]
                };
                let expected: f32 = (0..length)
                    .map(|column| vectors[index / 3][column] * get_weight(column))
                    .sum();
                assert!((product - expected).abs() < 1e-6 * length as f32);
            }
            assert_eq!(compute_products(&vectors[2..]), batch_products[6..]);
        }
    }
}

#[test]
fn reduce_vectors_writes_one_result_per_lane() {
    let values = generate_noise(16 * 16, 4);
    for level in isa::detect_levels() {
        let [sums, products] = dispatch!(level, simd => {
            let vectors = std::array::from_fn(|lane| math::load_vector(simd, &math::as_vectors(&values)[lane]));
            [math::reduce_vectors::<_, false>(vectors), math::reduce_vectors::<_, true>(vectors)].map(|reduced| reduced.to_array())
        });
        for (lane, vector) in values.chunks(16).enumerate() {
            assert!((sums[lane] - vector.iter().sum::<f32>()).abs() < 1e-5);
            let product: f32 = vector.iter().product();
            assert!((products[lane] - product).abs() <= 1e-5 * product.abs());
        }
    }
}

#[test]
fn pad_rows_prepends_zeros_and_unpad_rows_removes_them() {
    for length in 1..=49 {
        let rows = generate_noise(3 * length, 4);
        let padded = pad_rows(&rows, length);
        assert_eq!(padded.len(), 3 * length.next_multiple_of(16));
        for (padded, row) in padded.chunks(pad_length(length)).zip(rows.chunks(length)) {
            let (zeros, values) = padded.split_at(padded.len() - length);
            assert!(zeros.iter().all(|&zero| zero == 0.0) && values == row);
        }
        assert_eq!(unpad_rows(padded.to_vec(), length), rows);
    }
}

#[test]
fn mirror_lower_triangle_overwrites_the_upper_triangle() {
    for size in [0, 1, 2, 15, 16, 17, 50] {
        let original = generate_noise(size * size, 6);
        let mut square = original.clone();
        mirror_lower_triangle(&mut square);
        for (index, &value) in square.iter().enumerate() {
            let (row, column) = (index / size, index % size);
            assert_eq!(value, original[row.max(column) * size + row.min(column)]);
        }
    }
}
