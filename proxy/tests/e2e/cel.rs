//! Runs one table of expressions through vwproxy and through a ValidatingAdmissionPolicy on kube-apiserver.
//!
//! Each side first gets all expressions at once, and names those that it refuses. It then gets the others,
//! each guarded by its row's number, and judges one dry run for each row.

mod table;

use std::collections::HashMap;

use table::{Row, VARIABLES, Verdict, Write};

use crate::{
    eventually,
    harness::{client::Reply, proxy::Setup, scene::unique, space::Space, *},
};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
/// The line of the row that an object is for. An update of `status` cannot change `spec`.
const ROW: &str = "(has(object.status) ? object.status.row : object.spec.row)";
const DENIED: &str = "the row is false";

/// The verdict and its message, by line of the table.
type Verdicts = HashMap<usize, (Verdict, String)>;

pub async fn expressions_mean_what_they_mean_in_kubernetes() {
    let (server, rows, group) = (servers::plain().await, table::rows(), unique("cel") + ".example.io");
    let space = Space::plain(server);
    tokio::join!(space.add_type(&group, "Probe", "Namespaced"), space.add_type(&group, "Globe", "Cluster"));
    let mut stored = object(&group, "Probe", "stored", 0);
    stored["spec"]["n"] = 2.into();
    let stored = space.admin.create(&format!("/apis/{group}/v1/namespaces/default/probes"), stored).await;
    let run = Run { rows: &rows, group, stored };

    // vwproxy goes first, because its dry runs would meet the policy too.
    let vwproxy = run.through_vwproxy(server).await;
    let kubernetes = run.through_a_policy(&space.admin).await;

    let version = space.admin.read("/version").await;
    let minor: u32 = version["minor"].as_str().unwrap().trim_end_matches('+').parse().unwrap();
    let mut mismatches = Vec::new();
    for row in &rows {
        let wanted = row.before.filter(|(since, _)| minor < *since).map_or(row.kubernetes, |(_, old)| old);
        mismatches.extend(row.mismatch("Kubernetes", wanted, &kubernetes[&row.line]));
        mismatches.extend(row.mismatch("vwproxy", row.vwproxy, &vwproxy[&row.line]));
    }
    assert!(mismatches.is_empty(), "on Kubernetes 1.{minor}:\n{}", mismatches.join("\n"));
}

struct Run<'a> {
    rows: &'a [Row],
    group: String,
    /// The old object of every update.
    stored: Value,
}

impl Run<'_> {
    async fn through_vwproxy(&self, server: &servers::Server) -> Verdicts {
        let matches = json!({"group": self.group, "resources": ["probes", "probes/status", "globes"]});
        let rule =
            json!({"name": "table", "match": matches, "variables": variables(), "validations": self.all()});
        let clusters = json!([{"path": "root:plain", "kubeconfig": "plain"}]);
        let mut setup = Setup::new(json!({"clusters": clusters, "admission": {"rules": [rule]}}));
        setup.write("plain", server.kubeconfig("", json!({"token": "vwproxy-token"})));
        let refused = self.refusals(setup.run("check --config proxy.json").await.failed().lines());

        // Match conditions spare a debug build most of the guards.
        let loaded = self.loaded(&refused);
        let rules = loaded.chunks(20).map(|rows| {
            let (mut rule, lines) = (rule.clone(), rows.iter().map(|row| row.line).collect::<Vec<_>>());
            rule["name"] = format!("from-{}", lines[0]).into();
            rule["matchConditions"] = json!([{"name": "rows", "expression": format!("{ROW} in {lines:?}")}]);
            rule["validations"] = guarded(rows);
            rule
        });
        setup.config["admission"]["rules"] = rules.collect();
        let proxy = setup.start().await;
        self.dry_runs(&proxy.client().at("root:plain").user("admin"), refused, "cannot evaluate").await
    }

    async fn through_a_policy(&self, admin: &Client) -> Verdicts {
        let (name, policies) = (&self.group, format!("{ADMISSION}/validatingadmissionpolicies"));
        let rule = json!({"apiGroups": [self.group], "apiVersions": ["*"], "operations": ["*"], "resources": ["*/*"]});
        let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "variables": variables(), "validations": self.all()});
        let mut policy = json!({"metadata": {"name": name}, "spec": spec});
        let status = admin.send("POST", &format!("{policies}?dryRun=All"), &policy).await.json();
        let causes = status["details"]["causes"].as_array().unwrap_or_else(|| panic!("{status}"));
        let refused =
            self.refusals(causes.iter().map(|cause| format!("{}: {}", cause["field"], cause["message"])));

        policy["spec"]["validations"] = guarded(&self.loaded(&refused));
        admin.create(&policies, policy).await;
        let binding =
            json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
        admin.create(&format!("{ADMISSION}/validatingadmissionpolicybindings"), binding).await;
        let denied = self.rows.iter().find(|row| row.kubernetes == Verdict::Deny).unwrap();
        eventually!(self.dry_run(admin, denied).await.code == 422);
        self.dry_runs(admin, refused, "resulted in error").await
    }

    /// A validation for each row, in the table's order.
    fn all(&self) -> Value {
        self.rows.iter().map(|row| json!({"expression": row.expression})).collect()
    }

    /// Finds the rows that errors about `all()` name.
    fn refusals(&self, errors: impl Iterator<Item = impl AsRef<str>>) -> Verdicts {
        let refusal = |error: &str| {
            let index: usize = error.split_once("validations[")?.1.split_once(']')?.0.parse().unwrap();
            Some((self.rows[index].line, (Verdict::Refused, error.to_owned())))
        };
        errors.filter_map(|error| refusal(error.as_ref())).collect()
    }

    fn loaded(&self, refused: &Verdicts) -> Vec<&Row> {
        self.rows.iter().filter(|row| !refused.contains_key(&row.line)).collect()
    }

    /// Adds the verdicts of the rows that are not refused. A message with `failure` in it reports an error.
    async fn dry_runs(&self, client: &Client, mut verdicts: Verdicts, failure: &str) -> Verdicts {
        for row in self.loaded(&verdicts) {
            let reply = self.dry_run(client, row).await;
            let verdict = match reply.text() {
                _ if matches!(reply.code, 200 | 201) => (Verdict::Admit, String::new()),
                text if text.contains(DENIED) => (Verdict::Deny, reply.status(422)),
                text if text.contains(failure) => (Verdict::Error, reply.status(422)),
                text => panic!("table.txt:{}: {text}", row.line),
            };
            verdicts.insert(row.line, verdict);
        }
        verdicts
    }

    async fn dry_run(&self, client: &Client, row: &Row) -> Reply {
        let (group, mut changed) = (&self.group, self.stored.clone());
        changed["spec"] = object(group, "Probe", "stored", row.line)["spec"].take();
        let (method, path, body) = match row.write {
            Write::Create => ("POST", "namespaces/default/probes", object(group, "Probe", "new", row.line)),
            Write::Cluster => ("POST", "globes", object(group, "Globe", "new", row.line)),
            Write::Update => ("PUT", "namespaces/default/probes/stored", changed),
            Write::Status => {
                changed["status"] = json!({"row": row.line});
                ("PUT", "namespaces/default/probes/stored/status", changed)
            }
        };
        client.send(method, &format!("/apis/{group}/v1/{path}?dryRun=All"), &body).await
    }
}

/// A validation for each row. Its expression is evaluated only for the object that names the row.
fn guarded(rows: &[&Row]) -> Value {
    let expression = |row: &Row| format!("{ROW} != {} || ({}\n)", row.line, row.expression);
    rows.iter().map(|row| json!({"expression": expression(row), "message": DENIED})).collect()
}

fn object(group: &str, kind: &str, name: &str, row: usize) -> Value {
    let mut spec = table::spec();
    spec["row"] = row.into();
    json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn variables() -> Value {
    VARIABLES.iter().map(|(name, expression)| json!({"name": name, "expression": expression})).collect()
}
