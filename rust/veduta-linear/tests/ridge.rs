//! Compares the ridge solvers with a direct f64 solution of the primal problem, refitted for each
//! fold.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use veduta_kernels::Monitor;
use veduta_linear::{Error, FeatureBlock, RidgeFit, RidgeProblem, VectorStore, fit_ridge};

const IN_MEMORY: usize = usize::MAX;
const EXACT: usize = usize::MAX;
const STREAMING: usize = 0;

/// Vectors of one unsupervised block followed by one supervised block.
struct Dataset {
    blocks: [FeatureBlock; 2],
    classes: usize,
    vectors: Vec<Vec<f32>>,
    labels: Vec<usize>,
    penalties: Vec<f32>,
    folds: Vec<Option<usize>>,
    mined: Vec<bool>,
}

impl Dataset {
    /// About one row in six has no fold, and one in four was used to fit the supervised encoder.
    fn new(row_count: usize, lengths: [usize; 2], classes: usize, folds: usize, seed: u64) -> Self {
        let mut rng = Pcg64::seed_from_u64(seed);
        let labels: Vec<_> = (0..row_count).map(|row| row % classes).collect();
        let mut generate_vector = |label: usize| {
            let generate_value = |index: usize| {
                let signal = f32::from(index % classes == label);
                0.5 + signal + (1 + index % 3) as f32 * rng.random_range(-1.0..1.0)
            };
            (0..lengths[0] + lengths[1]).map(generate_value).collect()
        };
        Self {
            blocks: [
                FeatureBlock {
                    length: lengths[0],
                    weight: 1.0,
                    equalise_variance: false,
                    supervised: false,
                },
                FeatureBlock {
                    length: lengths[1],
                    weight: 0.5,
                    equalise_variance: true,
                    supervised: true,
                },
            ],
            classes,
            vectors: labels.iter().map(|&label| generate_vector(label)).collect(),
            labels,
            penalties: (0..row_count)
                .map(|_| rng.random_range(0.06..0.5))
                .collect(),
            folds: (0..row_count)
                .map(|row| (row < 2 || rng.random_ratio(5, 6)).then_some(row % folds))
                .collect(),
            mined: (0..row_count).map(|_| rng.random_ratio(1, 4)).collect(),
        }
    }

    fn build_store(&self, max_memory_bytes: usize) -> VectorStore {
        let mut store = VectorStore::new(self.blocks.into(), max_memory_bytes).unwrap();
        self.vectors
            .iter()
            .for_each(|vector| store.push(vector).unwrap());
        store
    }

    fn build_problem(&self, max_exact_rows: usize) -> RidgeProblem<'_> {
        RidgeProblem {
            class_count: self.classes,
            labels: &self.labels,
            penalties: &self.penalties,
            folds: &self.folds,
            is_mined: &self.mined,
            max_exact_rows,
            seed: 0,
        }
    }

    fn fit_model(&self, max_memory_bytes: usize, max_exact_rows: usize) -> RidgeFit {
        fit_ridge(
            &self.build_store(max_memory_bytes),
            self.build_problem(max_exact_rows),
            &Monitor::default(),
        )
        .unwrap()
    }

    /// Returns the standardised, unquantised vectors, each with a leading 1 for the bias.
    fn build_design_matrix(&self) -> Vec<Vec<f64>> {
        let standardisation = self.build_store(IN_MEMORY).compute_standardisation();
        let standardise_row = |vector: &Vec<f32>| {
            let values = vector
                .iter()
                .zip(&standardisation.mean)
                .zip(&standardisation.scales);
            let values = values.map(|((value, mean), scale)| f64::from((value - mean) * scale));
            [1.0].into_iter().chain(values).collect()
        };
        self.vectors.iter().map(standardise_row).collect()
    }

    /// Returns each class's bias followed by its weights, from the normal equations of the training
    /// rows.
    fn fit_reference(
        &self,
        length: usize,
        is_training_row: impl Fn(usize) -> bool,
    ) -> Vec<Vec<f64>> {
        let (size, design) = (1 + length, self.build_design_matrix());
        let mut system = vec![vec![0.0; size + self.classes]; size];
        (1..size).for_each(|index| system[index][index] = 1.0);
        system[0][0] = (design.len() as f64 / 100.0).max(1.0);
        for row in (0..design.len()).filter(|&row| is_training_row(row)) {
            let targets =
                (0..self.classes).map(|class| if class == self.labels[row] { 1.0 } else { -1.0 });
            let values: Vec<_> = design[row][..size].iter().copied().chain(targets).collect();
            for (equation, value) in system.iter_mut().zip(&values) {
                let factor = value / f64::from(self.penalties[row]);
                equation
                    .iter_mut()
                    .zip(&values)
                    .for_each(|(sum, other)| *sum += factor * other);
            }
        }
        for pivot in 0..size {
            let pivot_row: Vec<_> = system[pivot]
                .iter()
                .map(|value| value / system[pivot][pivot])
                .collect();
            for equation in &mut system {
                let factor = equation[pivot];
                equation
                    .iter_mut()
                    .zip(&pivot_row)
                    .for_each(|(value, pivot_value)| *value -= factor * pivot_value);
            }
            system[pivot] = pivot_row;
        }
        let get_column = |class| {
            system
                .iter()
                .map(|equation| equation[size + class])
                .collect()
        };
        (0..self.classes).map(get_column).collect()
    }

    /// Returns the maximum absolute error of the weights and biases.
    fn compute_weight_error(&self, fit: &RidgeFit) -> f64 {
        let length = self.vectors[0].len();
        let actual = fit.weights.chunks(length).zip(&fit.biases);
        let actual = actual.flat_map(|(weights, bias)| [bias].into_iter().chain(weights));
        compute_max_error(actual, self.fit_reference(length, |_| true).concat())
    }

    /// Returns the maximum absolute error of the held-out scores. Only the exact solver scores the
    /// encoder's training rows, using the unsupervised block alone.
    fn compute_held_out_error(&self, fit: &RidgeFit, scores_encoder_rows: bool) -> f64 {
        let design = self.build_design_matrix();
        let mut expected = vec![vec![f64::NAN; self.classes]; design.len()];
        for fold in 0..=*self.folds.iter().flatten().max().unwrap() {
            let is_outside_fold = |row: usize| self.folds[row].is_some_and(|other| other != fold);
            let [all_blocks, unsupervised] = [self.vectors[0].len(), self.blocks[0].length]
                .map(|length| self.fit_reference(length, is_outside_fold));
            for row in (0..design.len()).filter(|&row| self.folds[row] == Some(fold)) {
                let compute_score =
                    |head: &Vec<f64>| head.iter().zip(&design[row]).map(|(w, x)| w * x).sum();
                if scores_encoder_rows || !self.mined[row] {
                    let heads = if self.mined[row] {
                        &unsupervised
                    } else {
                        &all_blocks
                    };
                    expected[row] = heads.iter().map(compute_score).collect();
                }
            }
        }
        compute_max_error(&fit.held_out_scores, expected.concat())
    }
}

/// Returns the maximum absolute difference, and asserts that NaNs are at the same indices.
fn compute_max_error<'a>(actual: impl IntoIterator<Item = &'a f32>, expected: Vec<f64>) -> f64 {
    let actual: Vec<_> = actual.into_iter().map(|&value| f64::from(value)).collect();
    let get_nan_mask = |values: &[f64]| {
        values
            .iter()
            .map(|value| value.is_nan())
            .collect::<Vec<_>>()
    };
    assert_eq!(get_nan_mask(&actual), get_nan_mask(&expected));
    actual
        .iter()
        .zip(expected)
        .map(|(value, expected_value)| (value - expected_value).abs())
        .fold(0.0, f64::max)
}

fn collect_bits(fit: RidgeFit) -> Vec<u32> {
    [fit.weights, fit.biases, fit.held_out_scores]
        .concat()
        .into_iter()
        .map(f32::to_bits)
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn exact_solver_matches_refitting_each_fold(
        row_count in 4..150usize,
        lengths in [1..40usize, 1..20usize],
        classes in 2..6usize,
        folds in 2..12usize,
        seed: u64,
    ) {
        let dataset = Dataset::new(row_count, lengths, classes, folds, seed);
        let fit = dataset.fit_model(IN_MEMORY, EXACT);
        prop_assert!(dataset.compute_weight_error(&fit) < 2e-3);
        prop_assert!(dataset.compute_held_out_error(&fit, true) < 2e-3);
    }

    #[test]
    fn fit_is_identical_when_rows_spill_to_a_file(row_count in 4..60usize, max_memory_bytes in 0..2000usize, seed: u64) {
        let dataset = Dataset::new(row_count, [17, 5], 3, 4, seed);
        for solver in [EXACT, STREAMING] {
            prop_assert_eq!(collect_bits(dataset.fit_model(max_memory_bytes, solver)), collect_bits(dataset.fit_model(IN_MEMORY, solver)));
        }
    }
}

#[test]
fn exact_solver_matches_reference_for_many_row_blocks() {
    let dataset = Dataset::new(700, [50, 21], 4, 3, 0);
    let fit = dataset.fit_model(IN_MEMORY, EXACT);
    assert!(dataset.compute_weight_error(&fit) < 2e-3);
    assert!(dataset.compute_held_out_error(&fit, true) < 2e-3);
}

#[test]
fn streaming_solver_is_exact_for_one_row_block() {
    let dataset = Dataset::new(200, [30, 9], 3, 5, 1);
    let fit = dataset.fit_model(IN_MEMORY, STREAMING);
    assert!(dataset.compute_weight_error(&fit) < 2e-3);
    assert!(dataset.compute_held_out_error(&fit, false) < 2e-3);
}

#[test]
fn streaming_solver_approaches_the_optimum_for_many_row_blocks() {
    let dataset = Dataset::new(1100, [500, 40], 3, 2, 2);
    let fit = dataset.fit_model(100_000, STREAMING);
    let errors = [
        dataset.compute_weight_error(&fit),
        dataset.compute_held_out_error(&fit, false),
    ];
    assert!(errors[0] < 0.1 && errors[1] < 0.1, "{errors:?}");
}

#[test]
fn solvers_agree_on_long_vectors() {
    // The exact solver reads these rows in several column blocks, and the streaming solver in one.
    let mut dataset = Dataset::new(40, [4100, 4003], 3, 4, 3);
    dataset.mined.fill(false);
    let [exact, streaming] = [EXACT, STREAMING].map(|solver| {
        let fit = dataset.fit_model(50_000, solver);
        [fit.weights, fit.biases, fit.held_out_scores].concat()
    });
    assert!(compute_max_error(&exact, streaming.into_iter().map(f64::from).collect()) < 1e-4);
}

#[test]
fn held_out_scores_are_nan_with_fewer_than_two_folds() {
    for fold in [None, Some(7)] {
        let mut dataset = Dataset::new(30, [8, 3], 2, 2, 4);
        dataset.folds.fill(fold);
        for solver in [EXACT, STREAMING] {
            let fit = dataset.fit_model(IN_MEMORY, solver);
            assert!(dataset.compute_weight_error(&fit) < 2e-3);
            // The streaming solver scores a single fold with a model that has no training rows.
            if fold.is_none() || solver == EXACT {
                assert!(fit.held_out_scores.iter().all(|score| score.is_nan()));
            }
        }
    }
}

#[test]
fn fit_is_invariant_to_thread_count() {
    let dataset = Dataset::new(600, [300, 21], 3, 3, 5);
    for solver in [EXACT, STREAMING] {
        let fit_with_threads = |thread_count| {
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(thread_count)
                .build()
                .unwrap();
            collect_bits(pool.install(|| dataset.fit_model(100_000, solver)))
        };
        assert!(fit_with_threads(1) == fit_with_threads(3));
    }
}

#[test]
fn fit_reports_progress_and_can_be_cancelled() {
    let dataset = Dataset::new(50, [20, 5], 2, 3, 6);
    for solver in [EXACT, STREAMING] {
        let (store, monitor) = (dataset.build_store(IN_MEMORY), Monitor::default());
        fit_ridge(&store, dataset.build_problem(solver), &monitor).unwrap();
        assert!(monitor.progress() > 0.0);
        monitor.cancel();
        let result = fit_ridge(&store, dataset.build_problem(solver), &monitor);
        assert!(matches!(
            result,
            Err(Error::Compute(veduta_kernels::Error::Cancelled))
        ));
    }
}

#[test]
fn standardisation_splits_unit_variance_by_block_weight() {
    let dataset = Dataset::new(80, [13, 6], 3, 2, 7);
    let store = dataset.build_store(1000);
    let rows = (0..80).collect::<Vec<_>>();
    let mut values = vec![];
    for (columns, expected_variance) in [(0..13, 2.0 / 3.0), (13..19, 1.0 / 3.0)] {
        store
            .read_rows(
                &rows,
                columns.clone(),
                &store.compute_standardisation(),
                &mut values,
            )
            .unwrap();
        let variance = values.iter().map(|value| value * value).sum::<f32>() / 80.0;
        assert!((variance - expected_variance).abs() < 1e-3);
        assert!(values.iter().step_by(columns.len()).sum::<f32>().abs() < 1e-3);
    }
}

#[test]
fn invalid_input_error_names_the_cause() {
    let dataset = Dataset::new(6, [4, 2], 3, 2, 8);
    let (mut store, valid_problem) = (dataset.build_store(IN_MEMORY), dataset.build_problem(EXACT));
    for (problem, expected_message) in [
        (
            RidgeProblem {
                class_count: 2,
                ..valid_problem
            },
            "below the class count 2",
        ),
        (
            RidgeProblem {
                penalties: &[0.0; 6],
                ..valid_problem
            },
            "positive",
        ),
        (
            RidgeProblem {
                penalties: &[f32::NAN; 6],
                ..valid_problem
            },
            "positive",
        ),
        (
            RidgeProblem {
                folds: &[],
                ..valid_problem
            },
            "each of the 6 vectors",
        ),
    ] {
        let error = fit_ridge(&store, problem, &Monitor::default())
            .err()
            .unwrap();
        assert!(error.to_string().contains(expected_message), "{error}");
    }
    assert_eq!(
        store.push(&[1.0]).unwrap_err().to_string(),
        "expected 6 values, not 1"
    );
    assert!(
        store
            .push(&[f32::NAN; 6])
            .unwrap_err()
            .to_string()
            .contains("NaN")
    );
    assert!(VectorStore::new(vec![], 0).is_err());
}
