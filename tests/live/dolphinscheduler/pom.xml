<?xml version="1.0" encoding="UTF-8"?>
<!-- Resolves the published jars of one DolphinScheduler server. It builds nothing. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>healthmon</groupId>
  <artifactId>dolphinscheduler-classpath</artifactId>
  <version>1</version>
  <packaging>pom</packaging>

  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.apache.dolphinscheduler</groupId>
        <artifactId>dolphinscheduler-bom</artifactId>
        <version>${release}</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency>
      <groupId>org.apache.dolphinscheduler</groupId>
      <artifactId>dolphinscheduler-${server}</artifactId>
      <version>${release}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.dolphinscheduler</groupId>
      <artifactId>dolphinscheduler-task-shell</artifactId>
      <version>${release}</version>
    </dependency>
    <dependency>
      <groupId>com.mysql</groupId>
      <artifactId>mysql-connector-j</artifactId>
      <version>8.0.33</version>
      <scope>runtime</scope>
    </dependency>
    <!-- The server's default configuration and the DDL are published only in the source jars. -->
    <dependency>
      <groupId>org.apache.dolphinscheduler</groupId>
      <artifactId>dolphinscheduler-${server}</artifactId>
      <version>${release}</version>
      <classifier>sources</classifier>
    </dependency>
    <dependency>
      <groupId>org.apache.dolphinscheduler</groupId>
      <artifactId>dolphinscheduler-dao</artifactId>
      <version>${release}</version>
      <classifier>sources</classifier>
    </dependency>
  </dependencies>

  <profiles>
    <!-- SWITCH tasks evaluate JavaScript with an engine that Java 15 removed. -->
    <profile>
      <id>nashorn</id>
      <activation>
        <jdk>[15,)</jdk>
      </activation>
      <dependencies>
        <dependency>
          <groupId>org.openjdk.nashorn</groupId>
          <artifactId>nashorn-core</artifactId>
          <version>15.4</version>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
