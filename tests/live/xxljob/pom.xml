<?xml version="1.0" encoding="UTF-8"?>
<!-- Resolves the published executor library. Set xxljob.version to the version of the admin. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>healthmon</groupId>
  <artifactId>xxljob-executor-classpath</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>com.xuxueli</groupId>
      <artifactId>xxl-job-core</artifactId>
      <version>${xxljob.version}</version>
    </dependency>
  </dependencies>
</project>
