#!/usr/bin/env bash
# Installs the Go clients as .tools/bin/clients and the Python client as .tools/python, or with `java`, .tools/java.
# shellcheck source=.ci/lib.sh
source "$(dirname "$0")/../../../.ci/lib.sh"
clients=$repo/proxy/tests/clients

build_java() {
  { has javac && has mvn; } || die "The full tier needs a JDK, 17 or later, and Maven on PATH."
  echo "Building the Java client" >&2
  quietly mvn --batch-mode --file "$clients/java/pom.xml" -DoutputDirectory="$installed/lib" \
    -DmarkersDirectory="$installed/markers" org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
  # This is also the Java source's linter.
  javac --release 17 -Xlint:all -Xdoclint:all,-missing -Werror -cp "$installed/lib/*" -d "$installed" "$clients"/java/*.java
}

case $* in
  "")
    install_python python "$clients/python/requirements.txt"
    install_go clients "$clients/go" . "" 2
    ;;
  java)
    install_once java "$(cat "$clients"/java/{pom.xml,*.java})" build_java
    link_tool java "$installed"
    ;;
  *) echo "usage: install.sh [java]" >&2 && exit 2 ;;
esac
