//! Compares the exemplar SVM with a reference solver in f64, on every instruction set.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use veduta_kernels::{Monitor, Result, isa};
use veduta_linear::{ExemplarModel, ExemplarSettings, fit_exemplar};

const SETTINGS: ExemplarSettings = ExemplarSettings {
    positive_cost: 0.5,
    negative_cost: 0.01,
    tolerance: 1e-5,
};

/// Fits the first `positive_count` rows against the rest, with the entire solver on `level`.
fn fit_model(
    rows: &[Vec<f32>],
    positive_count: usize,
    settings: ExemplarSettings,
    level: isa::Level,
) -> Result<ExemplarModel> {
    let rows: Vec<&[f32]> = rows.iter().map(Vec::as_slice).collect();
    let (positives, negatives) = rows.split_at(positive_count);
    let run_solver = || fit_exemplar(positives, negatives, settings, &Monitor::default());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build();
    pool.unwrap().install(|| isa::with_level(level, run_solver))
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

fn get_signed_cost(row: usize, positive_count: usize, settings: ExemplarSettings) -> f64 {
    if row < positive_count {
        settings.positive_cost
    } else {
        -settings.negative_cost
    }
}

fn compute_objective(
    rows: &[Vec<f32>],
    positive_count: usize,
    settings: ExemplarSettings,
    model: &ExemplarModel,
) -> f64 {
    let losses = rows.iter().enumerate().map(|(index, row)| {
        let cost = get_signed_cost(index, positive_count, settings);
        let score = dot(row, &model.weights) + f64::from(model.bias);
        cost.abs() * (1.0 - cost.signum() * score).max(0.0)
    });
    dot(&model.weights, &model.weights) / 2.0 + losses.sum::<f64>()
}

/// Returns the optimal dual objective and weights, by SMO with the maximal violating pair.
fn fit_reference(
    rows: &[Vec<f32>],
    positive_count: usize,
    settings: ExemplarSettings,
) -> (f64, Vec<f64>) {
    let row_indices = || 0..rows.len();
    let costs: Vec<f64> = row_indices()
        .map(|row| get_signed_cost(row, positive_count, settings))
        .collect();
    let compute_kernel_row = |a: &Vec<f32>| rows.iter().map(|b| dot(a, b)).collect();
    let kernel: Vec<Vec<f64>> = rows.iter().map(compute_kernel_row).collect();
    let mut duals = vec![0.0; rows.len()];
    let mut gradients: Vec<f64> = costs.iter().map(|cost| cost.signum()).collect();
    loop {
        let get_upper_slack = |row: usize| costs[row].max(0.0) - duals[row];
        let get_lower_slack = |row: usize| duals[row] - costs[row].min(0.0);
        let compare_gradients = |a: &usize, b: &usize| gradients[*a].total_cmp(&gradients[*b]);
        let up = row_indices()
            .filter(|&row| get_upper_slack(row) > 1e-12)
            .max_by(compare_gradients)
            .unwrap();
        let down = row_indices()
            .filter(|&row| get_lower_slack(row) > 1e-12)
            .min_by(compare_gradients)
            .unwrap();
        if gradients[up] - gradients[down] < 1e-8 {
            let terms =
                row_indices().map(|row| duals[row] * (costs[row].signum() + gradients[row]));
            let compute_weight = |column: usize| {
                row_indices()
                    .map(|row| duals[row] * f64::from(rows[row][column]))
                    .sum()
            };
            let weights = (0..rows[0].len()).map(compute_weight).collect();
            return (terms.sum::<f64>() / 2.0, weights);
        }
        let curvature = kernel[up][up] + kernel[down][down] - 2.0 * kernel[up][down];
        let step = ((gradients[up] - gradients[down]) / curvature)
            .min(get_upper_slack(up))
            .min(get_lower_slack(down));
        duals[up] += step;
        duals[down] -= step;
        for row in row_indices() {
            gradients[row] -= step * (kernel[up][row] - kernel[down][row]);
        }
    }
}

fn generate_matrices() -> impl Strategy<Value = Vec<Vec<f32>>> {
    (1..70usize).prop_flat_map(|length| vec(vec(-1.0..1.0f32, length), 5..250))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn fit_reaches_the_optimum_for_any_row_offset(rows in generate_matrices(), positive_count in 1..4usize, offset in 0.0..30.0f32) {
        let (expected, _) = fit_reference(&rows, positive_count, SETTINGS);
        let rows: Vec<Vec<f32>> = rows.iter().map(|row| row.iter().map(|x| x + offset).collect()).collect();
        for level in isa::detect_levels() {
            let model = fit_model(&rows, positive_count, SETTINGS, level).unwrap();
            let actual = compute_objective(&rows, positive_count, SETTINGS, &model);
            prop_assert!((actual - expected).abs() < 2e-4, "got {actual}, expected {expected} on {}", isa::get_level_name(level));
        }
    }
}

/// Asserts, for 20 seeds, that the objective is within the documented duality gap of the optimum,
/// and that the weights match the reference.
fn assert_fits_are_optimal(
    [positive_count, negative_count, row_length]: [usize; 3],
    scale: f32,
    [positive_cost, negative_cost]: [f64; 2],
    tolerance: f64,
) {
    let settings = ExemplarSettings {
        positive_cost,
        negative_cost,
        tolerance,
    };
    for seed in 0..20 {
        let mut rng = Pcg64::seed_from_u64(seed);
        let generate_row = |row| {
            let mean = if row < positive_count { 0.3 } else { 0.0 };
            // The sum of three uniform values has unit variance and is roughly Gaussian.
            let mut sample_normal = || (0..3).map(|_| rng.random_range(-1.0..1.0)).sum::<f32>();
            (0..row_length)
                .map(|_| scale * (mean + sample_normal()))
                .collect()
        };
        let rows: Vec<Vec<f32>> = (0..positive_count + negative_count)
            .map(generate_row)
            .collect();
        let (expected, expected_weights) = fit_reference(&rows, positive_count, settings);
        for level in isa::detect_levels() {
            let model = fit_model(&rows, positive_count, settings, level).unwrap();
            let actual = compute_objective(&rows, positive_count, settings, &model);
            assert!(
                actual - expected <= settings.tolerance * (expected + positive_cost),
                "seed {seed}: objective {actual}, expected {expected}"
            );
            for (&actual, expected) in model.weights.iter().zip(&expected_weights) {
                let error = (f64::from(actual) - expected).abs();
                assert!(
                    error < 2e-3,
                    "seed {seed}: weight {actual}, expected {expected}"
                );
            }
        }
    }
}

#[test]
fn bias_is_optimal_for_unequal_costs() {
    assert_fits_are_optimal([9, 1, 10], 1.0, [2.0, 0.001], 1e-4);
    assert_fits_are_optimal([11, 8, 25], 0.2, [2.0, 0.001], 1e-4);
    assert_fits_are_optimal([12, 1, 43], 0.01, [0.5, 0.01], 1e-4);
}

#[test]
fn objective_is_optimal_for_many_support_vectors() {
    assert_fits_are_optimal([1, 400, 80], 3.0, [0.1, 0.1], 1e-4);
    // At 1e-4, f32 rounding would limit the duality gap of this shape.
    assert_fits_are_optimal([12, 200, 80], 3.0, [0.1, 0.1], 1e-3);
}

#[test]
fn weights_are_accurate_for_rows_of_small_scale() {
    assert_fits_are_optimal([3, 305, 1], 0.01, [0.5, 0.01], 1e-4);
    assert_fits_are_optimal([10, 5, 1], 0.01, [0.1, 0.1], 1e-4);
}

#[test]
fn identical_rows_give_a_constant_score() {
    let model = fit_model(&vec![vec![2.0; 5]; 200], 1, SETTINGS, isa::get_level()).unwrap();
    assert_eq!((model.weights, model.bias), (vec![0.0; 5], -1.0));
}

#[test]
fn fit_rejects_invalid_rows() {
    let get_error_message = |rows: &[Vec<f32>], positive_count| {
        fit_model(rows, positive_count, SETTINGS, isa::get_level())
            .err()
            .unwrap()
            .to_string()
    };
    assert!(get_error_message(&[vec![1.0]], 1).contains("a positive and a negative"));
    assert!(get_error_message(&[vec![1.0], vec![1.0, 2.0]], 1).contains("differ in length"));
    for invalid_value in [f32::NAN, f32::INFINITY, 1e30] {
        for index in 0..3 {
            let mut rows = vec![vec![1.0], vec![2.0], vec![3.0]];
            rows[index][0] = invalid_value;
            assert!(get_error_message(&rows, 2).contains("NaN"));
        }
    }
}
