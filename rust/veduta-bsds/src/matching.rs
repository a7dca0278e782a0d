//! Minimum-cost matching in a sparse bipartite graph, by shortest augmenting paths.
//!
//! Rows are inserted one at a time (Jonker and Volgenant 1987). Each column has a potential that
//! keeps the reduced costs non-negative, so Dijkstra's algorithm finds the shortest augmenting
//! path. The path ends at a free column, or at a row that becomes unmatched and incurs the penalty.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use veduta_kernels::Monitor;

const NONE: u32 = u32::MAX;

/// Adjacency lists: for each row, its candidate columns and their non-negative costs.
pub struct BipartiteGraph {
    starts: Vec<usize>,
    edges: Vec<(u32, i32)>,
    column_count: usize,
}

impl BipartiteGraph {
    pub fn new(column_count: usize) -> Self {
        Self {
            starts: vec![0],
            edges: Vec::new(),
            column_count,
        }
    }

    pub fn push_row(&mut self, edges: impl Iterator<Item = (u32, i32)>) {
        edges.for_each(|edge| self.edges.push(edge));
        self.starts.push(self.edges.len());
    }

    fn row_count(&self) -> usize {
        self.starts.len() - 1
    }

    fn row(&self, row: usize) -> &[(u32, i32)] {
        &self.edges[self.starts[row]..self.starts[row + 1]]
    }

    /// Returns the (row, column) pairs that minimise their costs plus `penalty` per unmatched row.
    pub fn find_min_cost_matching(&self, penalty: i32, monitor: &Monitor) -> Vec<(usize, usize)> {
        // A search ends sooner the more columns are free, so each connected component is searched
        // from its smaller side.
        let transposed = self.transpose();
        let (rows, columns) = self.select_smaller_sides(&transposed);
        let mut pairs = PathSearch::new(self, penalty).assign_rows(rows, monitor);
        let transposed_pairs = PathSearch::new(&transposed, penalty).assign_rows(columns, monitor);
        pairs.extend(
            transposed_pairs
                .into_iter()
                .map(|(column, row)| (row, column)),
        );
        pairs
    }

    fn transpose(&self) -> Self {
        let mut starts = vec![0; self.column_count + 1];
        for &(column, _) in &self.edges {
            starts[column as usize + 1] += 1;
        }
        for column in 0..self.column_count {
            starts[column + 1] += starts[column];
        }
        let (mut next, mut edges) = (starts.clone(), vec![(0, 0); self.edges.len()]);
        for row in 0..self.row_count() {
            for &(column, cost) in self.row(row) {
                edges[next[column as usize]] = (row as u32, cost);
                next[column as usize] += 1;
            }
        }
        Self {
            starts,
            edges,
            column_count: self.row_count(),
        }
    }

    /// Returns the rows of the components with no more rows than columns, and the others' columns.
    fn select_smaller_sides(&self, transposed: &Self) -> (Vec<u32>, Vec<u32>) {
        let graphs = [self, transposed];
        let mut visited = graphs.map(|graph| vec![false; graph.row_count()]);
        let mut selected = [Vec::new(), Vec::new()];
        let mut component = [Vec::new(), Vec::new()];
        let mut pending = Vec::new();
        for root in 0..self.row_count() {
            if !std::mem::replace(&mut visited[0][root], true) {
                pending.push((0, root as u32));
            }
            while let Some((side, vertex)) = pending.pop() {
                component[side].push(vertex);
                for &(neighbour, _) in graphs[side].row(vertex as usize) {
                    if !std::mem::replace(&mut visited[1 - side][neighbour as usize], true) {
                        pending.push((1 - side, neighbour));
                    }
                }
            }
            let smaller = usize::from(component[1].len() < component[0].len());
            selected[smaller].append(&mut component[smaller]);
            component[1 - smaller].clear();
        }
        selected.into()
    }
}

#[derive(Clone, Copy)]
struct Column {
    potential: i32,
    /// The row that is matched to this column, and the cost of their edge.
    matched_row: (u32, i32),
    /// In the current search: the length of the best path here, and its last row and edge cost.
    distance: i32,
    predecessor: (u32, i32),
}

struct PathSearch<'a> {
    graph: &'a BipartiteGraph,
    penalty: i32,
    columns: Vec<Column>,
    column_of_row: Vec<u32>,
    visited_columns: Vec<u32>,
    queue: BinaryHeap<Reverse<u64>>,
}

impl<'a> PathSearch<'a> {
    fn new(graph: &'a BipartiteGraph, penalty: i32) -> Self {
        let free = Column {
            potential: 0,
            matched_row: (NONE, 0),
            distance: i32::MAX,
            predecessor: (NONE, 0),
        };
        Self {
            graph,
            penalty,
            columns: vec![free; graph.column_count],
            column_of_row: vec![NONE; graph.row_count()],
            visited_columns: Vec::new(),
            queue: BinaryHeap::new(),
        }
    }

    fn assign_rows(mut self, mut rows: Vec<u32>, monitor: &Monitor) -> Vec<(usize, usize)> {
        // Hashing the order avoids long paths: along a line, each row would displace all earlier
        // ones.
        rows.sort_unstable_by_key(|row| row.wrapping_mul(0x9E37_79B9));
        for row in rows.into_iter().take_while(|_| !monitor.is_cancelled()) {
            let (length, end) = self.find_shortest_path(row);
            self.augment_path(length, end);
        }
        let pairs = self.column_of_row.into_iter().enumerate();
        let matched = pairs.filter(|&(_, column)| column != NONE);
        matched
            .map(|(row, column)| (row, column as usize))
            .collect()
    }

    /// Returns the length and last column of the shortest path: `NONE` if `start` stays unmatched.
    fn find_shortest_path(&mut self, start: u32) -> (i32, u32) {
        let (mut length, mut end) = (self.penalty, NONE);
        let (mut row, mut path_length) = (start, 0);
        self.queue.clear();
        loop {
            for &(index, cost) in self.graph.row(row as usize) {
                let column = &mut self.columns[index as usize];
                let distance = path_length + cost + column.potential;
                if distance < column.distance.min(length) {
                    if column.distance == i32::MAX {
                        self.visited_columns.push(index);
                    }
                    (column.distance, column.predecessor) = (distance, (row, cost));
                    if column.matched_row.0 == NONE {
                        (length, end) = (distance, index);
                    } else {
                        self.queue
                            .push(Reverse((distance as u64) << 32 | u64::from(index)));
                    }
                }
            }
            let (index, column) = loop {
                match self
                    .queue
                    .pop()
                    .map(|Reverse(key)| ((key >> 32) as i32, key as u32))
                {
                    Some((distance, index)) if distance < length => {
                        if distance == self.columns[index as usize].distance {
                            break (index, self.columns[index as usize]);
                        }
                    }
                    _ => return (length, end),
                }
            };
            (row, path_length) = (
                column.matched_row.0,
                column.distance - column.matched_row.1 - column.potential,
            );
            if path_length + self.penalty < length {
                (length, end) = (path_length + self.penalty, index);
            }
        }
    }

    fn augment_path(&mut self, length: i32, mut end: u32) {
        for index in self.visited_columns.drain(..) {
            let column = &mut self.columns[index as usize];
            column.potential += (length - column.distance).max(0);
            column.distance = i32::MAX;
        }
        if let Some(last) = self.columns.get(end as usize)
            && last.matched_row.0 != NONE
        {
            self.column_of_row[last.matched_row.0 as usize] = NONE;
        }
        while let Some(column) = self.columns.get_mut(end as usize) {
            column.matched_row = column.predecessor;
            end = std::mem::replace(&mut self.column_of_row[column.matched_row.0 as usize], end);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn solve_exhaustively(costs: &[Vec<Option<i32>>], used_columns: u32, penalty: i32) -> i32 {
        let Some((row, remaining_rows)) = costs.split_first() else {
            return 0;
        };
        (0..row.len())
            .filter(|column| used_columns >> column & 1 == 0)
            .filter_map(|column| {
                Some(
                    row[column]?
                        + solve_exhaustively(remaining_rows, used_columns | 1 << column, penalty),
                )
            })
            .fold(
                penalty + solve_exhaustively(remaining_rows, used_columns, penalty),
                i32::min,
            )
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(0),
            ..ProptestConfig::with_cases(2000)
        })]

        #[test]
        fn matching_cost_equals_exhaustive_minimum(
            costs in prop::collection::vec(
                prop::collection::vec(prop::option::weighted(0.4, 0..20), 5), 0..8),
            penalty in 1..60,
        ) {
            let mut graph = BipartiteGraph::new(5);
            for row in &costs {
                graph.push_row((0..5).filter_map(|column| Some((column as u32, row[column]?))));
            }
            let pairs = graph.find_min_cost_matching(penalty, &Monitor::default());
            for (index, a) in pairs.iter().enumerate() {
                prop_assert!(pairs[..index].iter().all(|b| a.0 != b.0 && a.1 != b.1));
            }
            let edge_cost: i32 = pairs.iter().map(|&(row, column)| costs[row][column].unwrap()).sum();
            let unmatched_count = (costs.len() - pairs.len()) as i32;
            prop_assert_eq!(edge_cost + penalty * unmatched_count, solve_exhaustively(&costs, 0, penalty));
        }
    }
}
